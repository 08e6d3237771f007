"""The weight files of a Hugging Face model folder, read and written a few rows at a time."""

import json
import struct
from pathlib import Path

import torch

from easyr1.checkpoint.archive import read_archive
from easyr1.checkpoint.manifest import Damaged
from easyr1.checkpoint.weight import Weight, in_file
from easyr1.messages import UserError

SINGLE, INDEX, ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"
FILE_BYTES = 5 * 10**9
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


def is_weight_file(name: str) -> bool:
    return name.startswith(("model", "pytorch_model", "adapter_model")) and name.endswith(
        (".safetensors", ".bin", ".index.json")
    )


def read_model(folder: Path) -> dict[str, Weight]:
    """The stored tensors under their on-disk names, from the files that transformers would choose."""
    for single, read in ((SINGLE, read_safetensors), ("pytorch_model.bin", read_archive)):
        if (folder / single).exists():
            return read(folder / single)
        if (index := folder / f"{single}.index.json").exists():
            try:
                files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            except (ValueError, KeyError):
                raise Damaged(folder, f"{index.name} cannot be read") from None
            return {name: weight for file in files for name, weight in read(folder / file).items()}
    raise UserError(f"{folder} holds no model weights: no {SINGLE}, pytorch_model.bin or index of them.")


def read_safetensors(path: Path) -> dict[str, Weight]:
    weights = {}
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(min(length, size, 100 << 20)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, stop = (8 + length + offset for offset in entry["data_offsets"])
            if stop > size:
                raise Damaged(path.parent, f"{path.name} is cut short")
            stride = torch.empty(entry["shape"], device="meta").stride()
            weights[name] = in_file(path, start, CODE_DTYPES[entry["dtype"]], tuple(entry["shape"]), stride)
    except FileNotFoundError:
        raise Damaged(path.parent, f"{path.name} is missing") from None
    except (struct.error, ValueError, KeyError) as error:
        raise Damaged(path.parent, f"{path.name} cannot be read ({error})") from None
    return weights


def write_model(weights: dict[str, Weight], folder: Path) -> None:
    files: list[dict[str, Weight]] = []
    room = 0
    for name, weight in weights.items():
        if not files or weight.nbytes > room:
            files.append({})
            room = FILE_BYTES
        files[-1][name] = weight
        room -= weight.nbytes
    if len(files) == 1:
        write_safetensors(weights, folder / SINGLE)
        return
    places: dict[str, str] = {}
    for number, part in enumerate(files, 1):
        file = f"model-{number:05}-of-{len(files):05}.safetensors"
        write_safetensors(part, folder / file)
        places |= dict.fromkeys(part, file)
    total = sum(weight.nbytes for weight in weights.values())
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2))


def write_safetensors(weights: dict[str, Weight], path: Path) -> None:
    """The library's writer needs all of a file's tensors in memory at once. This one needs one block."""
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, weight in sorted(weights.items(), key=lambda item: -item[1].dtype.itemsize):  # keeps each one aligned
        start, end = end, end + weight.nbytes
        header[name] = {"dtype": DTYPE_CODES[weight.dtype], "shape": weight.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, weight in weights.items():
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            for span in weight.spans():
                file.write(as_bytes(weight.rows(*span)))


def as_bytes(tensor: torch.Tensor) -> memoryview:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(torch.uint8).numpy().data
