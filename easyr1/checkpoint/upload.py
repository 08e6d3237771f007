"""Publish checkpoints to `<environment>/<model>/<method>/<checkpoint>/` in one repository, with a table in its card."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from easyr1.checkpoint.export import find_actor
from easyr1.checkpoint.hub import Repository
from easyr1.checkpoint.model_files import is_weight_file
from easyr1.checkpoint.placing import exported_files
from easyr1.checkpoint.run_folder import step_folders
from easyr1.messages import UserError

CARD = "README.md"
_BEGIN, _END = "<!-- easyr1 contents: begin -->", "<!-- easyr1 contents: end -->"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+-]*")  # safe in a path, a link and a table


@dataclass(frozen=True)
class Upload:
    actor: Path
    prefix: str  # in the repository
    training_files: dict[str, Path]  # by their names there; empty unless the content is full

    def already_in(self, files: list[str]) -> bool:
        has_model = any(name.startswith(f"{self.prefix}/hf/") for name in files)
        return has_model and self.training_files.keys() <= set(files)


def plan(paths: list[str], environment: str, model: str, method: str, full: bool) -> list[Upload]:
    """A path is a checkpoint, or a run folder for all of its checkpoints. Nothing is sent or written."""
    uploads: dict[str, Upload] = {}
    for path in (Path(each).expanduser() for each in paths):
        for actor in map(find_actor, step_folders(path).values() or [path]):
            folder = actor.parent if actor.name == "actor" else actor
            parts = {"--environment": environment, "--model": model, "--method": method, "The folder": folder.name}
            for label, part in parts.items():
                if not _NAME.fullmatch(part):
                    raise UserError(f"{label} {part!r} names a folder: use only letters, digits and . _ + -")
            prefix = "/".join(parts.values())
            if prefix in uploads and uploads[prefix].actor != actor:
                raise UserError(f"{uploads[prefix].actor} and {actor} would both go to {prefix}. Upload them apart.")
            files = _training_files(folder) if full else []
            uploads[prefix] = Upload(actor, prefix, {f"{prefix}/{file.as_posix()}": folder / file for file in files})
    return list(uploads.values())


def publish(upload: Upload, repository: Repository, export: Callable[[Path, Path], Path], overwrite: bool) -> bool:
    """One commit with the files and the card. False if they were already there."""
    present = [name for name in repository.listing()[1] if name.startswith(f"{upload.prefix}/")]
    if present and not overwrite:
        if upload.already_in(present):
            return False
        raise UserError(f"{repository.id} has other contents in {upload.prefix}/. Pass --overwrite to replace them.")
    with tempfile.TemporaryDirectory(prefix="easyr1-upload-") as scratch:
        merged = export(upload.actor, Path(scratch) / "hf")
        files = upload.training_files | {f"{upload.prefix}/hf/{name}": merged / name for name in exported_files(merged)}
        revision, existing = repository.listing()  # again: the export took a while
        replaced = {name for name in existing if name.startswith(f"{upload.prefix}/")}
        card = repository.read(CARD, revision) if CARD in existing else f"# {repository.id}\n"
        card = with_contents(card, [*(set(existing) - replaced), *files])
        repository.commit(f"Upload {upload.prefix}", {**files, CARD: card.encode()}, sorted(replaced), revision)
    return True


def with_contents(card: str, files: list[str]) -> str:
    """The card with its table rebuilt from the repository's files. The rest of its text is kept."""
    folders: dict[tuple[str, ...], set[str]] = {}
    for parts in (name.split("/") for name in files):
        if len(parts) > 4 and all(_NAME.fullmatch(part) for part in parts[:4]):
            folders.setdefault(tuple(parts[:4]), set()).add(parts[4])
    lines = [
        "## Contents",
        "",
        "| Environment | Model | Method | Checkpoint | Content | Merged weights |",
        "|---" * 6 + "|",
    ]
    for folder in sorted(folders, key=lambda parts: [_natural(part) for part in parts]):
        if "hf" in folders[folder]:
            content = "model" if folders[folder] == {"hf"} else "full"
            cells = [*(f"`{part}`" for part in folder), content, f"`{'/'.join(folder)}/hf`"]
            lines.append(f"| {' | '.join(cells)} |")
    table = "\n".join([_BEGIN, *lines, "", _END])
    before, found, rest = card.partition(_BEGIN)
    if found and _END in rest:
        return before + table + rest.partition(_END)[2]
    return f"{card.replace(_BEGIN, '').rstrip()}\n\n{table}\n"


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def _training_files(folder: Path) -> list[Path]:
    """All that a resume reads. Earlier exports are left out, since `hf/` holds the same weights."""
    files = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    return [
        file
        for file in files
        if file.parts[0] != "hf"
        and file.parent.name != "adapter"
        and not (file.parent.name == "huggingface" and is_weight_file(file.name))
        and not any(part.startswith(".") and part != ".metadata" for part in file.parts)
    ]
