"""Put an export in place, so that its folder never holds a partial model and no other model is lost."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from easyr1.checkpoint.durable import sync, sync_tree, write_json
from easyr1.checkpoint.manifest import FORMAT_VERSION
from easyr1.checkpoint.model_files import ADAPTER, INDEX, SINGLE, is_weight_file
from easyr1.messages import UserError

RECEIPT = ".easyr1_export.json"  # lists an export's files, so that a later one may replace exactly those
_ASIDE = ".unfinished_export_"
_ENTRIES = (SINGLE, INDEX, ADAPTER)  # without one of these, no loader takes the folder for a model


@contextmanager
def placed(target: Path, nbytes: int, *, own: bool) -> Iterator[Path]:
    """A folder to fill. If the block ends well, its files become `target`'s.

    `own` says that `target` is the checkpoint's own folder for it, so any weights there may be replaced.
    """
    if target.exists() and not target.is_dir():
        raise UserError(f"{target} is a file. Choose another --target_dir.")
    existed = target.exists()
    for name in sorted(set(_files(target)) - set(exported_files(target))):
        if not own and (is_weight_file(name) or name in ("config.json", "tokenizer_config.json")):
            raise UserError(f"{target} holds {name} of another model. Choose another --target_dir.")
    aside = target / f"{_ASIDE}{uuid.uuid4().hex[:8]}"  # inside, so on the same disk even if `target` is a mount
    try:
        for stale in target.glob(f"{_ASIDE}*"):
            shutil.rmtree(stale, ignore_errors=True)
        aside.mkdir(parents=True)
        if (free := shutil.disk_usage(aside).free) < nbytes:
            raise UserError(f"The export takes {nbytes / 1e9:.2f} GB, and {target} has {free / 1e9:.2f} GB free.")
        yield aside
        sync_tree(aside)
        _move_in(aside, target)
    except OSError as error:
        raise UserError(f"The export to {target} failed: {error}") from None
    finally:
        shutil.rmtree(aside, ignore_errors=True)
        if not existed and target.is_dir() and not any(target.iterdir()):
            target.rmdir()


def exported_files(folder: Path) -> list[str]:
    """The files of the export in this folder, if it holds one."""
    if not (folder / RECEIPT).exists():
        return []
    try:
        listed = set(json.loads((folder / RECEIPT).read_bytes())["files"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / RECEIPT} cannot be read. Delete it, or choose another --target_dir.") from None
    return [name for name in _files(folder) if name in listed]


def _files(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def _move_in(aside: Path, target: Path) -> None:
    """The entry file goes first and comes last: in between, the folder holds no model at all."""
    new = set(_files(aside))
    old = set(filter(is_weight_file, _files(target))) | (set(exported_files(target)) - new)
    write_json(target / RECEIPT, {"format_version": FORMAT_VERSION, "files": sorted(new | old)})
    for name in sorted(old, key=lambda name: name not in _ENTRIES):
        (target / name).unlink()
    for name in sorted(new, key=lambda name: name in _ENTRIES):
        (target / name).parent.mkdir(exist_ok=True)
        (aside / name).replace(target / name)
    sync(target)
