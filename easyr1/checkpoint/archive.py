"""Read what `torch.save` wrote, without running any of it and without loading its tensors.

`torch.load(weights_only=True)` will not do: it rebuilds DTensors and meshes with this torch's classes, which change
between releases. Here no name in the pickle is ever imported. Each becomes an inert record of its arguments.
"""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from easyr1.checkpoint.manifest import Damaged
from easyr1.checkpoint.weight import Weight, extent, in_file
from easyr1.messages import UserError

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
_INERT_MODULES = ("torch.distributed.", "torch._C._distributed")
_INERT_NAMES = {
    "torch.Tensor",
    "torch.device",
    "torch.serialization._get_layout",
    "torch._utils._rebuild_wrapper_subclass",
}


class Record:
    """Stands for an object of torch's. The subclass's name is that of the class or function in the pickle."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @property
    def kind(self) -> str:
        return type(self).__name__


def read_archive(path: Path, start: int = 0, length: int | None = None) -> Any:
    """The saved object, with a `Weight` for each tensor. The archive may be one of many in its file."""
    try:
        with path.open("rb") as file:
            window = _Window(file, start, path.stat().st_size if length is None else length)
            with zipfile.ZipFile(window) as archive:
                return _Unpickler(archive, window, path).load()
    except FileNotFoundError:
        raise Damaged(path.parent, f"{path.name} is missing") from None
    except (UserError, PermissionError):
        raise
    except Exception as error:  # a broken pickle raises almost anything
        raise Damaged(path.parent, f"{path.name} is cut short, or is not a file of torch.save ({error})") from None


def _subclass(rebuild: Any, kind: Any, arguments: tuple[Any, ...], state: Any) -> Weight | Record:
    """A tensor subclass, or a plain tensor with attributes, such as those that FSDP1 leaves on its parameters."""
    if kind.__name__ == "Tensor":
        return rebuild(*arguments)
    record = kind(*arguments)
    record.state = state[1] if isinstance(state, tuple) else state  # (attributes, slots) if it has slots
    return record


@dataclass(frozen=True)
class _Storage:
    offset: int  # in the file
    nbytes: int
    dtype: torch.dtype


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, window: "_Window", path: Path) -> None:
        self.members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        self.window, self.path = window, path
        if "byteorder" in self.members and archive.read(self.members["byteorder"]) != b"little":
            raise ValueError("it is big-endian")
        super().__init__(io.BytesIO(archive.read(self.members["data.pkl"])))

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := _STORAGES.get(name, vars(torch).get(name)), torch.dtype):
            return dtype
        # Functions are made afresh, since a pickle can set attributes on whatever it is handed.
        known = {
            "__builtin__.getattr": lambda _, nested: type(nested, (Record,), {}),  # how pickle names a nested class
            "collections.OrderedDict": OrderedDict,
            "torch.Size": tuple,
            "torch._tensor._rebuild_from_type_v2": lambda *arguments: _subclass(*arguments),
            "torch._utils._rebuild_parameter": lambda weight, *_: weight,
            "torch._utils._rebuild_parameter_with_state": lambda weight, *_: weight,
            "torch._utils._rebuild_tensor_v2": lambda *arguments: self._tensor(*arguments[:4]),
        }
        if (full_name := f"{module}.{name}") in known:
            return known[full_name]
        if full_name in _INERT_NAMES or module.startswith(_INERT_MODULES):
            return type(name, (Record,), {})
        raise UserError(f"{self.path} asks for {full_name}, which has no place among weights. Nothing in it was run.")

    def persistent_load(self, identity: Any) -> _Storage:
        _, dtype, key, *_ = identity
        member = self.members[f"data/{key}"]
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was compressed")
        # A member's bytes follow its 30-byte header, which ends with the lengths of two more fields.
        self.window.seek(member.header_offset + 26)
        skipped = 30 + sum(struct.unpack("<HH", self.window.read(4)))
        return _Storage(self.window.start + member.header_offset + skipped, member.file_size, dtype)

    def _tensor(self, storage: _Storage, first: int, shape: tuple[int, ...], stride: tuple[int, ...]) -> Weight:
        size, elements = storage.dtype.itemsize, extent(shape, stride)
        if min((first, *shape, *stride)) < 0 or (elements and (first + elements) * size > storage.nbytes):
            raise ValueError("a tensor lies outside its storage")
        return in_file(self.path, storage.offset + first * size, storage.dtype, tuple(shape), tuple(stride))


class _Window(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, file: io.BufferedReader, start: int, length: int) -> None:
        self.file, self.start, self.length = file, start, length
        file.seek(start)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: self.start, io.SEEK_CUR: self.file.tell(), io.SEEK_END: self.start + self.length}[whence]
        return self.file.seek(origin + offset) - self.start

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.length - self.tell())
        return self.file.read(left if size < 0 else min(size, left))
