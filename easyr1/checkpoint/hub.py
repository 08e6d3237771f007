"""A model repository on the Hugging Face Hub. It is private unless the user asks otherwise."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete
from huggingface_hub.utils import validate_repo_id

from easyr1.checkpoint.model_files import is_weight_file
from easyr1.checkpoint.placing import exported_files
from easyr1.messages import UserError


def require_repo_id(repo_id: str) -> None:
    try:
        validate_repo_id(repo_id)
    except ValueError:
        raise UserError(f"{repo_id!r} is not a repository id. Write it as owner/name.") from None


class Repository:
    def __init__(self, repo_id: str, public: bool) -> None:
        """Creates it if need be, so that a missing token shows before any long work."""
        require_repo_id(repo_id)
        self._api, self.id = huggingface_hub.HfApi(), repo_id
        with self._explained():
            self.id = self._api.create_repo(repo_id, private=not public, exist_ok=True).repo_id
            private = self._api.repo_info(self.id).private
        if not private and not public:
            raise UserError(f"{self.id} is public, so nothing was uploaded. Pass --public, or name another repository.")
        if private and public:
            raise UserError(f"{self.id} is private. Leave --public out, or make it public in its settings on the Hub.")

    def listing(self) -> tuple[str, list[str]]:
        """The current revision, and its files."""
        with self._explained():
            revision = str(self._api.repo_info(self.id).sha)
            return revision, self._api.list_repo_files(self.id, revision=revision)

    def read(self, name: str, revision: str) -> str:
        with self._explained():
            return Path(self._api.hf_hub_download(self.id, name, revision=revision)).read_text(encoding="utf-8")

    def commit(
        self, message: str, files: Mapping[str, Path | bytes], remove: Iterable[str] = (), parent: str | None = None
    ) -> None:
        """All or nothing. With `parent`, it fails if someone else has committed since that revision."""
        with self._explained():
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationDelete(name) for name in remove if name not in files),
                *(CommitOperationAdd(name, source) for name, source in files.items()),
            ]
            self._api.create_commit(self.id, operations, commit_message=message, parent_commit=parent)

    def publish_export(self, folder: Path) -> None:
        """At the repository's root. An earlier model's weight files go: a loader could prefer them."""
        files = {name: folder / name for name in exported_files(folder)}
        stale = [name for name in self.listing()[1] if "/" not in name and is_weight_file(name)]
        self.commit("Upload model", files, stale)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub client's errors share no base class
            reason = " ".join(str(error).split()) or type(error).__name__
            raise UserError(
                f"The Hub request for {self.id} failed: {reason}\n"
                "Check the connection and that HF_TOKEN may write there, then run the same command again."
            ) from None
