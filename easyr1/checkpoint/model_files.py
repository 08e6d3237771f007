"""Reading and writing weight files: safetensors, `torch.save` files, and Hugging Face model folders made of them."""

import json
import logging
import zipfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from torch.distributed.tensor import DTensor

from easyr1.checkpoint.lazy_tensor import LazyTensor, from_file, from_meta_load
from easyr1.checkpoint.manifest import Damaged
from easyr1.messages import UserError

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_FILE = "adapter_model.safetensors"
MAX_FILE_BYTES = 5 * 10**9
# safetensors' names for dtypes. `description.json` and the model's fingerprint use them too.
DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
CODE_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}

# torch warns about every device mesh that it unpickles without its process groups. We never use those meshes.
logging.getLogger("torch.distributed.device_mesh").addFilter(lambda record: "unpickling" not in record.getMessage())


def is_weight_file(name: str) -> bool:
    """Whether transformers or PEFT could take a file of this name for weights, or for an index of weights."""
    prefixes, suffixes = ("model", "pytorch_model", "adapter_model"), (".safetensors", ".bin", ".index.json")
    return name.startswith(prefixes) and name.endswith(suffixes)


def read_model(folder: Path) -> dict[str, LazyTensor]:
    """A model folder's tensors under their on-disk names, from the files that transformers would choose."""
    for file_name, read in ((WEIGHTS_FILE, read_safetensors), ("pytorch_model.bin", _read_bin)):
        if (folder / file_name).exists():
            return read(folder / file_name)
        index = folder / f"{file_name}.index.json"
        if index.exists():
            try:
                files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            except (ValueError, KeyError):
                raise Damaged(folder, f"{index.name} cannot be read") from None
            return {name: weight for file in files for name, weight in read(folder / file).items()}
    raise UserError(f"{folder} holds no model weights: no {WEIGHTS_FILE}, pytorch_model.bin or index of them.")


def read_adapter(folder: Path) -> dict[str, LazyTensor]:
    """The tensors in a folder of PEFT's layout, from the file that PEFT would choose."""
    pickled = folder / "adapter_model.bin"
    if pickled.exists() and not (folder / ADAPTER_FILE).exists():
        return _read_bin(pickled)
    return read_safetensors(folder / ADAPTER_FILE)


def read_safetensors(path: Path) -> dict[str, LazyTensor]:
    """The tensors of one safetensors file. Only its header is read here."""
    try:
        path.open("rb").close()  # safetensors reports every failure to open as a missing file
        headers = {}
        with safe_open(path, "numpy") as file:
            for name in file.offset_keys():
                entry = file.get_slice(name)
                headers[name] = torch.empty(entry.get_shape(), dtype=CODE_DTYPES[entry.get_dtype()], device="meta")
    except FileNotFoundError:
        raise Damaged(path.parent, f"{path.name} is missing") from None
    except (SafetensorError, KeyError) as error:
        raise Damaged(path.parent, f"{path.name} is cut short, or cannot be read ({error})") from None
    # safetensors has checked that the tensors follow each other without gaps, up to the end of the file.
    offset = path.stat().st_size - sum(header.nbytes for header in headers.values())
    weights = {}
    for name, header in headers.items():
        weights[name] = from_file(path, offset, header)
        offset += header.nbytes
    return weights


def load_on_meta(path: Path) -> dict[str, Any]:
    """Load the state dict in a `torch.save` file with torch's restricted unpickler, without the tensors' values.

    `from_meta_load` reads the values of a tensor in it.
    """
    try:
        with torch.serialization.safe_globals(_stand_ins(path)):
            state = torch.load(path, map_location="meta", weights_only=True)
        if not isinstance(state, dict):
            raise ValueError("it holds no state dict")
        _require_readable_in_place(path, state)
        return state
    except FileNotFoundError:
        raise Damaged(path.parent, f"{path.name} is missing") from None
    except (UserError, PermissionError):
        raise
    except Exception as error:  # a broken pickle raises almost anything
        raise Damaged(path.parent, f"{path.name} is cut short, or is not a file of torch.save ({error})") from None


def _read_bin(path: Path) -> dict[str, LazyTensor]:
    return {name: from_meta_load(path, tensor) for name, tensor in load_on_meta(path).items()}


class _StandIn:
    """Takes the place of a class that a pickle names. It keeps the object's attributes, and does nothing."""

    def __init__(self, *arguments: Any) -> None:
        pass


def _stand_ins(path: Path) -> list[Any]:
    """(class, name in the pickle) for each name that torch's allowlist lacks. No such name is ever imported.

    The parts of a DTensor move between modules from one release of torch to the next, and another release may have
    written the file. Any other name is refused.
    """
    names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    if any(name.endswith(".ShardedTensor") for name in names):
        raise UserError(f"{path} holds ShardedTensors, not DTensors. FSDP1 without a device mesh is not supported.")
    stand_ins = []
    for name in names:
        if not name.startswith(("torch.distributed.", "torch._C._distributed")):
            raise UserError(f"{path} asks for {name}, which has no place among weights. Nothing in it was run.")
        class_name = name.rpartition(".")[2]
        stand_ins.append((DTensor if class_name == "DTensor" else type(class_name, (_StandIn,), {}), name))
    return stand_ins


def _require_readable_in_place(path: Path, state: dict[str, Any]) -> None:
    """Refuse a file that a zip tool has repacked: torch computes offsets on the assumption that it wrote the zip."""
    with zipfile.ZipFile(path) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError("it was compressed")
    reader: Any = torch._C.PyTorchFileReader(str(path))
    true_offsets = {reader.get_record_offset(name) for name in reader.get_all_records()}
    for value in state.values():
        tensor: Any = value._local_tensor if isinstance(value, DTensor) else value
        if isinstance(tensor, torch.Tensor) and tensor.untyped_storage()._checkpoint_offset not in true_offsets:
            raise ValueError("it was repacked")


def write_model(weights: dict[str, LazyTensor], folder: Path) -> None:
    """Write one safetensors file, or for a large model several and their index."""
    split = split_state_dict_into_shards_factory(
        weights,
        get_storage_size=lambda weight: weight.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=MAX_FILE_BYTES,
    )
    for file_name, names in split.filename_to_tensors.items():
        write_safetensors({name: weights[name] for name in names}, folder / file_name)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))


def write_safetensors(weights: dict[str, LazyTensor], path: Path) -> None:
    """Write a safetensors file block by block. The library's writer needs all of its tensors in memory at once.

    The file is the header's length in 8 bytes, the header in JSON, and then the tensors' bytes.
    """
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, weight in sorted(weights.items(), key=lambda item: -item[1].dtype.itemsize):  # keeps each one aligned
        start, end = end, end + weight.nbytes
        header[name] = {"dtype": DTYPE_CODES[weight.dtype], "shape": weight.shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        data_start = file.tell()
        for name, weight in weights.items():  # in the caller's order, which keeps one layer's experts together
            file.seek(data_start + header[name]["data_offsets"][0])
            for start, stop in weight.blocks():
                file.write(as_bytes(weight.read_rows(start, stop)))


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's elements in row-major order, whatever its strides."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(torch.uint8).numpy().data
