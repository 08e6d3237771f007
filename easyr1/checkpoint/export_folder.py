"""Putting an export in place, so that its folder never holds a partial model and no other model is lost."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from easyr1.checkpoint.manifest import write_json
from easyr1.checkpoint.model_files import ADAPTER_FILE, INDEX_FILE, WEIGHTS_FILE, is_weight_file
from easyr1.files import fsync
from easyr1.messages import UserError

FILE_LIST = ".easyr1_export.json"  # lists an export's files, so that a later one may replace exactly those
_STAGING_PREFIX = ".unfinished_export_"
_ENTRY_FILES = (WEIGHTS_FILE, INDEX_FILE, ADAPTER_FILE)  # without one of these, no loader takes a folder for a model


@contextmanager
def staged_export(target: Path, nbytes: int, *, is_default: bool) -> Iterator[Path]:
    """Yield an empty folder for `nbytes` of weights. If the block raises nothing, its files move into `target`.

    `is_default` says that `target` is the checkpoint's own folder for exports, so any weights there may be replaced.
    """
    if target.exists() and not target.is_dir():
        raise UserError(f"{target} is a file. Choose another --target_dir.")
    existed = target.exists()
    for name in sorted(set(_list_files(target)) - set(exported_files(target))):
        if not is_default and (is_weight_file(name) or name in ("config.json", "tokenizer_config.json")):
            raise UserError(f"{target} holds {name} of another model. Choose another --target_dir.")
    # Inside the target, so that it is on the same disk even if the target is a mount point.
    staging = target / f"{_STAGING_PREFIX}{uuid.uuid4().hex[:8]}"
    try:
        for stale in target.glob(f"{_STAGING_PREFIX}*"):
            shutil.rmtree(stale, ignore_errors=True)
        staging.mkdir(parents=True)
        free = shutil.disk_usage(staging).free
        if free < nbytes:
            raise UserError(f"The export takes {nbytes / 1e9:.2f} GB, and {target} has {free / 1e9:.2f} GB free.")
        yield staging
        for path in [*staging.rglob("*"), staging]:
            fsync(path)
        _move_files(staging, target)
    except OSError as error:
        raise UserError(f"The export to {target} failed: {error}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if not existed and target.is_dir() and not any(target.iterdir()):
            target.rmdir()


def exported_files(folder: Path) -> list[str]:
    """The files of the export in this folder, if it holds one."""
    if not (folder / FILE_LIST).exists():
        return []
    try:
        listed = set(json.loads((folder / FILE_LIST).read_bytes())["files"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / FILE_LIST} cannot be read. Delete it, or choose another --target_dir.") from None
    return [name for name in _list_files(folder) if name in listed]


def _list_files(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def _move_files(staging: Path, target: Path) -> None:
    """Replace the earlier export in `target` with the staged one.

    The old entry file is removed first and the new one arrives last. In between, the folder holds no model at all.
    """
    new = set(_list_files(staging))
    obsolete = set(filter(is_weight_file, _list_files(target))) | (set(exported_files(target)) - new)
    write_json(target / FILE_LIST, {"format_version": 1, "files": sorted(new | obsolete)})
    for name in sorted(obsolete, key=lambda name: name not in _ENTRY_FILES):
        (target / name).unlink()
    for name in sorted(new, key=lambda name: name in _ENTRY_FILES):
        (target / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(target / name)
    fsync(target)
