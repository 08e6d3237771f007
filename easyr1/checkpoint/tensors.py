"""Saving and loading a flat dict of tensors and DTensors with torch.distributed.checkpoint (DCP), at any rank count."""

import io
import math
import os
import pickle
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.utils import _create_file_view
from torch.distributed.tensor import DTensor

from easyr1.checkpoint.lazy_tensor import LazyTensor, from_meta_load, from_shards
from easyr1.checkpoint.manifest import DIGEST_SUFFIX, Damaged
from easyr1.files import fsync
from easyr1.messages import UserError

METADATA = ".metadata"

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one process is a normal way to run


def start_save(state: Mapping[str, torch.Tensor], actor_folder: Path, group: ProcessGroup | None) -> Future[Any]:
    """Copy this rank's part to the CPU, then write it in the background. Training may continue at once.

    Every rank calls this, with a gloo group that nothing else uses meanwhile. `finish_save` waits for the result.
    """
    # One thread: torch drops the errors of any further ones. No copy-ahead: it would touch the GPU from that thread.
    writer = _Writer(actor_folder, sync_files=False, thread_count=1, per_thread_copy_ahead=0)
    writer.fs = _DurableFileSystem()
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    saving: Any = dcp.async_save(
        dict(state), storage_writer=writer, planner=planner, process_group=group, no_dist=group is None
    )
    return saving


def finish_save(saving: Future[Any]) -> None:
    """Wait for a save. If any rank failed, every rank raises its error: `OSError` with `ENOSPC` for a full disk."""
    with _unwrap_rank_errors():
        saving.result()


def load(state: Mapping[str, torch.Tensor], folder: Path, group: ProcessGroup | None) -> None:
    """Fill `state` in place from an `actor/` folder. What is stored but not asked for stays unread."""
    metadata = read_metadata(folder)
    for name, tensor in state.items():
        stored: Any = metadata.state_dict_metadata.get(name)
        if stored is None or stored.size != tensor.shape:
            found = "does not hold it" if stored is None else f"holds it as {list(stored.size)}"
            raise UserError(
                f"This run needs {name} of shape {list(tensor.shape)}, and {folder} {found}. "
                "Resume with the model and the LoRA and freezing settings that it was saved with."
            )
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    with _unwrap_rank_errors():
        reader = _RestrictedReader(folder, metadata)
        dcp.load(dict(state), storage_reader=reader, planner=planner, process_group=group, no_dist=group is None)


def read_model_tensors(folder: Path) -> dict[str, LazyTensor]:
    """The `model.*` tensors of an `actor/` folder, without that prefix, joined from every rank's chunks."""
    metadata: Any = read_metadata(folder)
    weights = {}
    for name, stored in metadata.state_dict_metadata.items():
        if not name.startswith("model."):
            continue
        if sum(math.prod(chunk.sizes) for chunk in stored.chunks) != math.prod(stored.size):
            raise Damaged(folder, f"only a part of {name} is stored")
        shards = []
        for chunk in stored.chunks:
            location = metadata.storage_data[MetadataIndex(name, chunk.offsets)]
            shards.append((chunk.offsets, _lazy_chunk(folder, location, tuple(chunk.sizes), stored.properties.dtype)))
        weights[name.removeprefix("model.")] = from_shards(tuple(stored.size), shards)
    return weights


def _lazy_chunk(folder: Path, location: Any, shape: tuple[int, ...], dtype: torch.dtype) -> LazyTensor:
    """One rank's chunk of a tensor. DCP stores it as the output of `torch.save`, one of many in that rank's file."""
    path = folder / location.relative_path

    @cache
    def locate() -> LazyTensor:
        with path.open("rb") as file:
            archive: Any = _create_file_view(file, location.offset, location.length)
            try:
                tensor = torch.load(archive, map_location="meta", weights_only=True)
                return from_meta_load(path, tensor, location.offset)
            except Exception:  # a broken pickle raises almost anything
                raise Damaged(folder, f"{path.name} holds no tensor at byte {location.offset}") from None

    return LazyTensor(shape, dtype, lambda start, stop: locate().read_rows(start, stop))


def stored_names(folder: Path) -> set[str]:
    return set(read_metadata(folder).state_dict_metadata)


def read_metadata(folder: Path) -> dcp.Metadata:
    """Read `.metadata`, DCP's index of a folder, and check that it names only tensors, in files that are there."""
    try:
        metadata = _MetadataUnpickler(io.BytesIO((folder / METADATA).read_bytes())).load()
        items = metadata.state_dict_metadata.values()
        min_file_sizes: dict[str, int] = {}
        for location in metadata.storage_data.values():
            name = location.relative_path
            min_file_sizes[name] = max(min_file_sizes.get(name, 0), location.offset + location.length)
    except Exception as error:  # a broken pickle raises almost anything
        raise Damaged(folder, f"{METADATA} cannot be read ({error})") from None
    if not all(isinstance(item, dcp.TensorStorageMetadata) for item in items):
        raise Damaged(folder, "it holds items that are not tensors")
    for name, min_size in min_file_sizes.items():
        if Path(name).name != name or not (folder / name).is_file() or (folder / name).stat().st_size < min_size:
            raise Damaged(folder, f"{name} is missing or cut short")
    return metadata


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, or all of a plain tensor."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@contextmanager
def _unwrap_rank_errors() -> Iterator[None]:
    """Raise the error of the lowest rank that failed. DCP wraps them in a BaseException, which handlers would miss."""
    try:
        yield
    except dcp.CheckpointException as wrapper:
        raise wrapper.failures[min(wrapper.failures)][0] from None


class _Writer(dcp.FileSystemWriter):
    def stage(self, state_dict: dict[str, Any], **_: Any) -> dict[str, Any]:
        """Copy each shard to the host once. torch's own staging copies a DTensor twice, while the GPUs wait."""
        staged = {}
        for name, tensor in state_dict.items():
            copy = local_part(tensor).to("cpu", copy=True, memory_format=torch.contiguous_format)
            staged[name] = DTensor(copy, tensor._spec, requires_grad=False) if isinstance(tensor, DTensor) else copy
        return staged


class _HashingFile(io.BufferedWriter):
    """A file that hashes what is written to it, and remembers an error in writing."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.digest = xxhash.xxh3_128()
        self.failure: OSError | None = None

    def write(self, data: Any) -> int:
        self.digest.update(data)
        try:
            return super().write(data)
        except OSError as error:
            self.failure = error
            raise


class _DurableFileSystem(FileSystem):
    """Flushes each file that DCP writes to the disk, and leaves a tensor file's digest beside it for the manifest."""

    @contextmanager
    def create_stream(self, path: str | os.PathLike, mode: str) -> Any:
        path = Path(path)
        with _HashingFile(path) as file:
            try:
                yield file
            finally:
                if file.failure:  # torch.save hides a full disk behind an error of its own
                    raise file.failure
        fsync(path)
        if path.suffix == ".distcp":
            path.with_name(path.name + DIGEST_SUFFIX).write_text(file.digest.hexdigest())


class _RestrictedReader(dcp.FileSystemReader):
    """DCP's reader, given metadata that is already read. Its own `read_metadata` unpickles without restriction."""

    def __init__(self, folder: Path, metadata: dcp.Metadata) -> None:
        super().__init__(folder)
        self.metadata = metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata


def _memory_format_named(owner: Any, name: str) -> _MEM_FORMAT_ENCODING:
    if owner is not _MEM_FORMAT_ENCODING or name not in _MEM_FORMAT_ENCODING.__members__:
        raise pickle.UnpicklingError(f"it asks for the attribute {name}, which is not allowed")
    return _MEM_FORMAT_ENCODING[name]


class _PortableProperties(TensorProperties):
    """A tensor's properties from any torch. 2.16 stores its strides as a sixth, which older versions cannot unpack."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state[:5])  # each chunk has its own strides anyway


class _MetadataUnpickler(pickle.Unpickler):
    """Unpickles `.metadata`, allowing only the classes that it is made of."""

    ALLOWED = frozenset(
        {
            "torch.Size",
            "torch.serialization._get_layout",
            "torch.distributed.checkpoint.filesystem._StorageInfo",
            "torch.distributed.checkpoint.metadata.BytesStorageMetadata",
            "torch.distributed.checkpoint.metadata.ChunkStorageMetadata",
            "torch.distributed.checkpoint.metadata.Metadata",
            "torch.distributed.checkpoint.metadata.MetadataIndex",
            "torch.distributed.checkpoint.metadata.StorageMeta",
            "torch.distributed.checkpoint.metadata.TensorStorageMetadata",
            "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":  # Python 3.13 moved it
            return PurePosixPath
        if (module, name) == ("builtins", "getattr"):  # how early releases of Python 3.11 pickle an enum's member
            return _memory_format_named
        if (module, name) == ("torch.distributed.checkpoint.metadata", "TensorProperties"):
            return _PortableProperties
        if f"{module}.{name}" in self.ALLOWED or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")
