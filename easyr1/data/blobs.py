"""References to a medium's bytes: a file, a slice of a table's file, or a list of frames.

They are small enough to send to a worker, which reads the bytes itself.
"""

import io
import os
from typing import Any, BinaryIO, NamedTuple

import xxhash

from easyr1.data.cache import cache_path, write_to_cache

_SAMPLE_BYTES = 4096


class Blob(NamedTuple):
    """A file, or the bytes of one cell inside a table's file."""

    path: str
    start: int = 0
    length: int | None = None  # None: the whole file

    def open(self) -> BinaryIO:
        if self.length is None:
            return open(self.path, "rb")
        return io.BufferedReader(_FileSlice(self.path, self.start, self.length))

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def __str__(self) -> str:
        return self.path if self.length is None else f"the {self.length:,} bytes embedded in {self.path}"


class FrameList(NamedTuple):
    """A video given as pictures."""

    frames: tuple[Blob, ...]
    fps: float

    def __str__(self) -> str:
        return f"the frame list that starts with {self.frames[0]}"


def signature_of(blob: Blob) -> str:
    """A quick hash of a medium: of its length, its first bytes and those in its middle. Empty if it has none."""
    with blob.open() as file:
        sample = file.read(_SAMPLE_BYTES)
        length = file.seek(0, os.SEEK_END)
        file.seek(length // 2)
        return xxhash.xxh3_64_hexdigest(sample + file.read(_SAMPLE_BYTES), seed=length) if length else ""


def store_in_cache(data: bytes) -> Blob:
    """Write bytes that exist only in memory, such as a decoded `data:` URI, to a file that workers can read."""
    name = xxhash.xxh3_128_hexdigest(data)
    path = cache_path("media", name[:2], name)
    if not path.exists():
        write_to_cache(path, data)
    return Blob(str(path), 0, len(data))


class _FileSlice(io.RawIOBase):
    """A byte range of a file, as a seekable file of its own."""

    def __init__(self, path: str, start: int, length: int) -> None:
        self._start, self._length, self._position = start, length, 0
        self._descriptor = -1  # `close` runs even if opening fails
        self._descriptor = os.open(path, os.O_RDONLY)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._length)[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = max(0, min(len(buffer), self._length - self._position))
        count = os.preadv(self._descriptor, [memoryview(buffer)[:wanted]], self._start + self._position)
        self._position += count
        return count

    def close(self) -> None:
        if not self.closed and self._descriptor >= 0:
            os.close(self._descriptor)
        super().close()


def as_cell(source: Blob | FrameList) -> Any:
    """A cell that names this medium in a new table, whichever folder that table is in."""
    if isinstance(source, FrameList):
        return {"video": [as_cell(frame) for frame in source.frames], "fps": source.fps}
    return source.path if source.length is None else store_in_cache(source.read()).path


def describe_source(source: Blob | FrameList) -> dict[str, Any]:
    """Where a medium is stored, as plain data from which any process, now or later, can find it."""
    if isinstance(source, FrameList):
        return {"frames": [describe_source(frame) for frame in source.frames], "fps": source.fps}
    return source._asdict() | {"path": os.path.abspath(source.path)}


def described_source(described: dict[str, Any]) -> Blob | FrameList:
    """The inverse of `describe_source`."""
    if "frames" in described:
        return FrameList(tuple(Blob(**frame) for frame in described["frames"]), described["fps"])
    return Blob(**described)
