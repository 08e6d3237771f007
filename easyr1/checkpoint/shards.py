"""The weights of an `actor/` folder as whole tensors, whoever sharded them. No process group is needed."""

import math
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.metadata import MetadataIndex

from easyr1.checkpoint.archive import Record, read_archive
from easyr1.checkpoint.manifest import Damaged
from easyr1.checkpoint.tensors import read_metadata
from easyr1.checkpoint.weight import Weight, assembled, deferred
from easyr1.messages import UserError

_SHARD_FILE = re.compile(r"model_world_size_(\d+)_rank_\d+\.pt")
# What PEFT, FSDP, activation checkpointing and torch.compile add to a parameter's name.
_WRAPPERS = re.compile(
    r"^base_model\.model\.|(?<![^.])(base_layer|_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\."
    r"|(?<=\.lora_[AB]\.)default\."
)


def read_own(actor_folder: Path) -> dict[str, Weight]:
    """The `model.*` tensors of one of our checkpoints, without that prefix."""
    metadata: Any = read_metadata(actor_folder)
    weights = {}
    for name, stored in metadata.state_dict_metadata.items():
        if name.startswith("model."):
            dtype, pieces = stored.properties.dtype, []
            for chunk in stored.chunks:
                place = metadata.storage_data[MetadataIndex(name, chunk.offsets)]
                locate = partial(read_archive, actor_folder / place.relative_path, place.offset, place.length)
                pieces.append((tuple(chunk.offsets), deferred(tuple(chunk.sizes), dtype, locate)))
            if sum(math.prod(piece.shape) for _, piece in pieces) != math.prod(stored.size):
                raise Damaged(actor_folder, f"only a part of {name} is stored")
            weights[name.removeprefix("model.")] = assembled(tuple(stored.size), dtype, pieces)
    return weights


def holds_shards(actor_folder: Path) -> bool:
    """Whether verl or EasyR1 wrote this folder."""
    return bool(_world_sizes(actor_folder))


def read_shards(actor_folder: Path) -> dict[str, Weight]:
    """The tensors of verl's or EasyR1's `model_world_size_W_rank_r.pt` files, under their unwrapped names."""
    world_size, *others = _world_sizes(actor_folder)
    if others:
        raise UserError(
            f"{actor_folder} holds shards of {world_size} ranks and of {others[0]}. Move the older set away."
        )

    @cache
    def of_rank(rank: int) -> dict[str, Any]:
        if rank == world_size:
            raise ValueError("its pieces do not add up")
        content = read_archive(actor_folder / f"model_world_size_{world_size}_rank_{rank}.pt")
        if not isinstance(content, dict):
            raise Damaged(actor_folder, f"rank {rank}'s file is not a state dict")
        return content

    weights = {}
    for name in of_rank(0):
        try:
            weights[_WRAPPERS.sub("", name)] = _join(name, of_rank, actor_folder)
        except (AttributeError, KeyError, IndexError, TypeError, ValueError) as error:
            raise Damaged(actor_folder, f"the ranks' files disagree about {name} ({error})") from None
    return weights


def _world_sizes(actor_folder: Path) -> list[int]:
    matches = (_SHARD_FILE.fullmatch(path.name) for path in actor_folder.glob("model_world_size_*"))
    return sorted({int(match[1]) for match in matches if match})


def _join(name: str, of_rank: Callable[[int], dict[str, Any]], folder: Path) -> Weight:
    first = of_rank(0)[name]
    if isinstance(first, Weight):  # a buffer, or one rank's whole parameter: every rank has the same
        return first
    shape, dimension, piece = _unwrap(first, name, folder)
    if piece.shape == shape:
        return piece
    # Ranks 0, 1, ... hold consecutive pieces. Once they fill the tensor, the rest are empty or replicas.
    pieces, filled, dtype = [], 0, piece.dtype
    while True:
        expected = (*shape[:dimension], piece.shape[dimension], *shape[dimension + 1 :])
        if piece.shape != expected or piece.dtype != dtype or filled + piece.shape[dimension] > shape[dimension]:
            raise ValueError(f"a piece of shape {list(piece.shape)} does not fit {list(shape)}")
        pieces.append((tuple(filled if axis == dimension else 0 for axis in range(len(shape))), piece))
        filled += piece.shape[dimension]
        if filled == shape[dimension]:
            return assembled(shape, dtype, pieces)
        *_, piece = _unwrap(of_rank(len(pieces))[name], name, folder)


def _unwrap(pickled: Record, name: str, folder: Path) -> tuple[tuple[int, ...], int, Weight]:
    """A DTensor's full shape, its sharded dimension and this rank's piece."""
    if pickled.kind != "DTensor":
        raise UserError(f"{name} in {folder} is not a tensor or DTensor. FSDP1 without a device mesh is not supported.")
    shape, fields = pickled.arguments[2], pickled.state
    *outer, inner = fields["_spec"].state["placements"]
    if any(placement.kind != "Replicate" for placement in outer) or inner.kind not in ("Shard", "Replicate"):
        kinds = ", ".join(placement.kind for placement in (*outer, inner))
        raise UserError(f"{name} in {folder} is placed as ({kinds}). Only FSDP is supported, not tensor parallelism.")
    return tuple(shape), inner.state["dim"] if inner.kind == "Shard" else 0, fields["_local_tensor"]
