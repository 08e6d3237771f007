"""A run's copy in a store that fsspec reaches, such as an S3 bucket.

    mirror.json                     the index: which checkpoints are whole, and their files
    global_step_N.<digest>/         a checkpoint. The digest keeps another save of that step from overwriting it.
    logs/

A folder counts only once the index lists it, and is removed only once the index no longer does.
"""

import io
import json
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from easyr1.files import fsync, require_version
from easyr1.messages import UserError

INDEX = "mirror.json"
LOGS = "logs"
_BLOCK_BYTES = 64 * 2**20  # S3 takes 10,000 parts, so a file may have 625 GB
_SMALLEST_BLOCK_BYTES = 5 * 2**20  # that S3 takes
_PROBE = ".probe_folder"


@dataclass
class StoredCheckpoint:
    folder: str
    step: int
    files: list[str]


@dataclass
class MirrorIndex:
    run: str  # an id that the run's folder holds too
    name: str = ""  # the project's and the experiment's, by which a machine without that folder knows the run
    writer: str = ""  # an id of the process that wrote this
    checkpoints: list[StoredCheckpoint] = field(default_factory=list)  # oldest first
    best_steps: list[int] = field(default_factory=list)  # never pruned
    logs: list[str] = field(default_factory=list)
    format_version: int = 1


class RemoteStore:
    """Its methods raise whatever the store's library does."""

    def __init__(self, url: str) -> None:
        self.files, self.root = fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
        self.is_object_store = self.files.async_impl  # it has no folders, and an object appears whole or not at all

    def lies_in(self, folder: Path) -> bool:
        return isinstance(self.files, LocalFileSystem) and Path(self.root).resolve().is_relative_to(folder.resolve())

    def read_index(self) -> MirrorIndex | None:
        try:
            content = json.loads(self.files.cat_file(self._path(INDEX)))
        except FileNotFoundError:
            return None
        require_version(content["format_version"], MirrorIndex.format_version, INDEX)
        index = MirrorIndex(**content | {"checkpoints": [StoredCheckpoint(**each) for each in content["checkpoints"]]})
        for name in [*index.logs, *(name for each in index.checkpoints for name in (each.folder, *each.files))]:
            if PurePosixPath("/", name).as_posix() != f"/{name}" or not name or ".." in name.split("/"):
                raise UserError(f"{INDEX} names {name!r}, which lies outside the run's folder.")
        return index

    def write_index(self, index: MirrorIndex) -> None:
        self.replace(INDEX, io.BytesIO(json.dumps(asdict(index)).encode()))

    def require_writable(self) -> None:
        """Make each kind of call that an upload makes, since a store or its policy may refuse any one of them."""
        name = f"{_PROBE}/file"
        self._write_in_blocks(name, io.BytesIO(bytes(_SMALLEST_BLOCK_BYTES + 1)), _SMALLEST_BLOCK_BYTES)
        self.replace(name, io.BytesIO(b"probe"))
        self.size(name)
        self.remove(_PROBE)

    def put(self, name: str, source: BinaryIO) -> None:
        """Write a file that nothing lists yet. After an error, a part of it may be there."""
        self._write_in_blocks(name, source, _BLOCK_BYTES)

    def replace(self, name: str, source: BinaryIO) -> None:
        """Write a file that fits in memory, so that a reader finds the old content or the new."""
        if self.is_object_store:
            self.files.pipe_file(self._path(name), source.read())
        else:
            self.put(f"{name}.partial", source)
            self.files.mv(self._path(f"{name}.partial"), self._path(name))

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            return self.files.size(self._path(name))
        return None

    def get(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self.files.get_file(self._path(name), str(target))
        fsync(target)

    def remove(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            if self.is_object_store:
                # One by one: some stores refuse a bulk delete, and s3fs hides the errors within one.
                for path in self.files.find(self._path(folder)):
                    self.files.rm_file(path)
            else:
                self.files.rm(self._path(folder), recursive=True)

    def _write_in_blocks(self, name: str, source: BinaryIO, block_bytes: int) -> None:
        if not self.is_object_store:  # there it would create a mistyped bucket
            self.files.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        with self.files.open(self._path(name), "wb", block_size=block_bytes) as target:
            shutil.copyfileobj(source, target, block_bytes)

    def _path(self, name: str) -> str:
        return f"{self.root.rstrip('/')}/{name}"
