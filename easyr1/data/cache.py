"""The folder for what can be made again: media headers, and media unpacked from tables."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from easyr1.messages import UserError

_VERSION = "data-v1"  # of every format below it


def cache_folder() -> Path:
    return Path(os.environ.get("EASYR1_CACHE") or "~/.cache/easyr1").expanduser().absolute()


def cache_path(*parts: str) -> Path:
    return cache_folder().joinpath(_VERSION, *parts)


def name_for(key: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(key).encode())


def stamp(status: os.stat_result) -> list[int]:
    """Changes with every edit of a file, even one that restores its modification time."""
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A scratch path that becomes `path` once written, so that no run ever reads half a file."""
    scratch = path.with_name(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        if error.errno is None:  # pyarrow's word for a damaged input
            raise
        raise UserError(f"Cannot write {path}: {error.strerror}. Set EASYR1_CACHE to a folder with room.") from error
