"""File operations whose result survives a power cut."""

import errno
import json
import os
from pathlib import Path
from typing import Any


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network and FUSE mounts have no such call
            raise
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        sync(path)


def write_json(path: Path, content: Any) -> None:
    """A reader finds the old file or the new one, never a part."""
    aside = path.with_name(f".{path.name}.partial")
    try:
        aside.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        sync(aside)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)
    sync(path.parent)
