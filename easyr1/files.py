"""Reading users' text files and our own versioned ones, and writing files so that a crash cannot leave half of one."""

import errno
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from easyr1.messages import UserError, warn_once


def decode_text(data: bytes) -> str:
    """The text in a file's bytes: UTF-8, or UTF-16 or UTF-32 as Windows saves them. Raises `UnicodeError` otherwise."""
    return data.decode(json.detect_encoding(data))


def cache_folder() -> Path:
    """Where easyr1 keeps what can be made again."""
    return Path(os.environ.get("EASYR1_CACHE") or "~/.cache/easyr1").expanduser().absolute()


def stamp(status: os.stat_result) -> list[int]:
    """A file's size and times. They change with every edit, even one that restores its modification time."""
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def fsync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network and FUSE mounts have no such call
            raise
    finally:
        os.close(descriptor)


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file's content. A reader, even after a power cut, finds the old content or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")  # runs may share a cache folder
    try:
        partial.write_bytes(data)
        fsync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    fsync(path.parent)


def set_aside(path: Path) -> Path:
    """Rename a file or a folder to the first free `<name>.replaced_N`, and return that."""
    names = (path.with_name(f"{path.name}.replaced_{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


def require_version(found: object, newest: int, source: object) -> None:
    """Refuse stored data that a later release wrote. Every version from 1 to `newest` can be read."""
    if found not in range(1, newest + 1):
        raise UserError(f"{source} has format version {found}, and this easyr1 reads up to {newest}. Upgrade easyr1.")


def versioned_lines(path: Path, newest: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record of a JSONL file that a run wrote, with its line number. A half-written last line is left out."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line) if line.strip() else None
            except ValueError:
                if line.endswith(b"\n"):
                    raise UserError(f"{path} line {number} is not JSON. Remove it.") from None
                warn_once(f"{path} ends in a half-written line, which is left out.")
                return
            if isinstance(record, dict):
                require_version(record.get("version", 1), newest, path)
                yield number, record
            elif line.strip():
                raise UserError(f"{path} line {number} is not a record that a run wrote. Remove it.")
