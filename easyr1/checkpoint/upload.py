"""Uploading to a model repository on the Hugging Face Hub.

`easyr1 upload` sends each checkpoint to `<environment>/<model>/<method>/<checkpoint>/`, and keeps a table of them in
the model card. `easyr1 merge --hf_upload_path` sends one export to the repository's root.
"""

import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete
from huggingface_hub.utils import validate_repo_id

from easyr1.checkpoint.card import CARD, SECOND_CARD
from easyr1.checkpoint.companions import companion_files
from easyr1.checkpoint.export import find_actor
from easyr1.checkpoint.export_folder import exported_files
from easyr1.checkpoint.manifest import MANIFEST, read_manifest
from easyr1.checkpoint.model_files import is_weight_file
from easyr1.checkpoint.run_folder import step_folders
from easyr1.messages import UserError

_TABLE_BEGIN, _TABLE_END = "<!-- easyr1 contents: begin -->", "<!-- easyr1 contents: end -->"
_FOLDER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+-]*")  # safe in a path, a link and a table
_OTHER_TRAINERS_FILES = (  # verl's and EasyR1's
    *("model_world_size_*.pt", "optim_world_size_*.pt", "extra_state_world_size_*.pt", "data.pt", "dataloader.pt"),
    *("fsdp_config.json", "lora_train_meta.json", "lora_adapter/adapter_config.json", "lora_adapter/adapter_model.*"),
)


def require_repo_id(repo_id: str) -> None:
    try:
        validate_repo_id(repo_id)
    except ValueError:
        raise UserError(f"{repo_id!r} is not a repository id. Write it as owner/name.") from None


class Repository:
    """A model repository, private unless the user asks otherwise. A failed request raises `UserError`."""

    def __init__(self, repo_id: str, public: bool) -> None:
        """Create the repository if need be, so that a missing token shows before any long work."""
        require_repo_id(repo_id)
        self._api, self.id = huggingface_hub.HfApi(), repo_id
        with self._as_user_error():
            self.id = self._api.create_repo(repo_id, private=not public, exist_ok=True).repo_id
            private = self._api.repo_info(self.id).private
        if not private and not public:
            raise UserError(f"{self.id} is public, so nothing was uploaded. Pass --public, or name another repository.")
        if private and public:
            raise UserError(f"{self.id} is private. Leave --public out, or make it public in its settings on the Hub.")

    def list_files(self) -> tuple[str, list[str]]:
        """The current revision, and its files."""
        with self._as_user_error():
            revision = str(self._api.repo_info(self.id).sha)
            return revision, self._api.list_repo_files(self.id, revision=revision)

    def read(self, name: str, revision: str) -> str:
        with self._as_user_error():
            return Path(self._api.hf_hub_download(self.id, name, revision=revision)).read_text(encoding="utf-8")

    def commit(
        self, message: str, files: Mapping[str, Path | bytes], remove: Iterable[str] = (), parent: str | None = None
    ) -> None:
        """Add and remove files in one commit. With `parent`, it fails if anyone has committed since that revision."""
        with self._as_user_error():
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationDelete(name) for name in remove if name not in files),
                *(CommitOperationAdd(name, source) for name, source in files.items()),
            ]
            self._api.create_commit(self.id, operations, commit_message=message, parent_commit=parent)

    def publish_export(self, folder: Path) -> None:
        """Upload an export to the root, and remove an earlier model's weight files, which a loader could prefer.

        A README that is already there may be the user's own, so it stays, and the export's card goes beside it.
        """
        files = {name: folder / name for name in exported_files(folder)}
        existing = self.list_files()[1]
        if card := files.pop(CARD, None) or files.pop(SECOND_CARD, None):
            files[SECOND_CARD if CARD in existing else CARD] = card
        stale = [name for name in existing if "/" not in name and is_weight_file(name)]
        self.commit("Upload model", files, stale)

    @contextmanager
    def _as_user_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub client's errors share no base class
            reason = " ".join(str(error).split()) or type(error).__name__
            raise UserError(
                f"The Hub request for {self.id} failed: {reason}\n"
                "Check the connection and that HF_TOKEN may write there, then run the same command again."
            ) from None


@dataclass(frozen=True)
class Upload:
    """One checkpoint to send."""

    actor: Path
    prefix: str  # in the repository
    training_files: dict[str, Path]  # by their names there; empty unless the content is full

    def already_in(self, files: list[str]) -> bool:
        has_model = any(name.startswith(f"{self.prefix}/hf/") for name in files)
        return has_model and self.training_files.keys() <= set(files)


def plan_uploads(paths: list[str], environment: str, model: str, method: str, full: bool) -> list[Upload]:
    """List the uploads for some paths, without sending anything. A run folder stands for all of its checkpoints."""
    uploads: dict[str, Upload] = {}
    for given in paths:
        path = Path(given).expanduser()
        for actor in map(find_actor, step_folders(path).values() or [path]):
            folder = actor.parent if actor.name == "actor" else actor
            parts = {"--environment": environment, "--model": model, "--method": method, "The folder": folder.name}
            for label, part in parts.items():
                if not _FOLDER_NAME.fullmatch(part):
                    raise UserError(f"{label} {part!r} names a folder: use only letters, digits and . _ + -")
            prefix = "/".join(parts.values())
            if prefix in uploads and uploads[prefix].actor != actor:
                raise UserError(f"{uploads[prefix].actor} and {actor} would both go to {prefix}. Upload them apart.")
            files = _training_files(folder) if full else []
            uploads[prefix] = Upload(actor, prefix, {f"{prefix}/{file.as_posix()}": folder / file for file in files})
    return list(uploads.values())


def publish(upload: Upload, repository: Repository, export: Callable[[Path, Path], Path], overwrite: bool) -> bool:
    """Export a checkpoint, and commit it with the updated card. Returns False if it was already there."""
    present = [name for name in repository.list_files()[1] if name.startswith(f"{upload.prefix}/")]
    if present and not overwrite:
        if upload.already_in(present):
            return False
        raise UserError(f"{repository.id} has other contents in {upload.prefix}/. Pass --overwrite to replace them.")
    with tempfile.TemporaryDirectory(prefix="easyr1-upload-") as scratch:
        merged = export(upload.actor, Path(scratch) / "hf")
        files = upload.training_files | {f"{upload.prefix}/hf/{name}": merged / name for name in exported_files(merged)}
        revision, existing = repository.list_files()  # again: the export took a while
        replaced = {name for name in existing if name.startswith(f"{upload.prefix}/")}
        card = repository.read(CARD, revision) if CARD in existing else f"# {repository.id}\n"
        card = with_contents_table(card, [*(set(existing) - replaced), *files])
        repository.commit(f"Upload {upload.prefix}", {**files, CARD: card.encode()}, sorted(replaced), revision)
    return True


def with_contents_table(card: str, files: list[str]) -> str:
    """The card with its table rebuilt from the repository's files. The rest of its text is kept."""
    folders: dict[tuple[str, ...], set[str]] = {}  # (environment, model, method, checkpoint): its entries
    for name in files:
        parts = name.split("/")
        if len(parts) > 4 and all(_FOLDER_NAME.fullmatch(part) for part in parts[:4]):
            folders.setdefault(tuple(parts[:4]), set()).add(parts[4])
    lines = [
        "## Contents",
        "",
        "| Environment | Model | Method | Checkpoint | Content | Merged weights |",
        "|---|---|---|---|---|---|",
    ]
    for folder in sorted(folders, key=lambda parts: [_natural_key(part) for part in parts]):
        if "hf" in folders[folder]:
            content = "model" if folders[folder] == {"hf"} else "full"
            cells = [*(f"`{part}`" for part in folder), content, f"`{'/'.join(folder)}/hf`"]
            lines.append(f"| {' | '.join(cells)} |")
    table = "\n".join([_TABLE_BEGIN, *lines, "", _TABLE_END])
    before, found, rest = card.partition(_TABLE_BEGIN)
    if found and _TABLE_END in rest:
        return before + table + rest.partition(_TABLE_END)[2]
    return f"{card.replace(_TABLE_BEGIN, '').rstrip()}\n\n{table}\n"


def _natural_key(name: str) -> str:
    """A sort key that puts global_step_9 before global_step_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def _training_files(folder: Path) -> list[Path]:
    """The files that a resume reads, relative to the checkpoint. Nothing else that lies there is sent."""
    roles = [folder, folder / "actor", folder / "critic"]
    paths = {
        role / place / name for role in roles for place in ("", "huggingface") for name in companion_files(role / place)
    }
    if (folder / MANIFEST).exists():
        listed = {folder / name for name in read_manifest(folder)["files"]}
        # An earlier release copied any text file of the base model's folder there, and then checked it on resuming.
        if others := sorted(path for path in listed - paths if path.parent.name == "huggingface"):
            raise UserError(f"{others[0]} is not a model's file, but a resume needs it. Upload with --content model.")
        paths |= {folder / MANIFEST, *listed}
    else:
        paths |= {path for role in roles for pattern in _OTHER_TRAINERS_FILES for path in role.glob(pattern)}
    return [path.relative_to(folder) for path in sorted(paths) if path.is_file()]
