"""The cache folder, for what can be made again: media headers, and media unpacked from tables."""

from pathlib import Path

import xxhash

from easyr1.files import cache_folder, write_atomically
from easyr1.messages import UserError

_VERSION = "data-v1"  # of every format below it


def cache_path(*parts: str) -> Path:
    return cache_folder().joinpath(_VERSION, *parts)


def name_for(key: object) -> str:
    """A file name that is the same for every key with the same `repr`."""
    return xxhash.xxh3_128_hexdigest(ascii(key).encode())


def write_to_cache(path: Path, data: bytes) -> None:
    """Write a file atomically, so that no run ever reads half of it. Raises `UserError` if the cache has no room."""
    try:
        write_atomically(path, data)
    except OSError as error:
        raise cannot_write(path, error) from error


def cannot_write(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write {path}: {error.strerror}. Set EASYR1_CACHE to a folder with room.")
