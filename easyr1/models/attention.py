"""Attention over a pack: a prompt attends to itself, and each response to its prompt and itself."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from easyr1.models.kernels import SDPA
from easyr1.models.varlen import Varlen, bottom_right_mask, sdpa

PACKED_ATTENTION = "easyr1_packed"
TOWER_ATTENTION = "easyr1_flash_tower"  # towers pass their window boundaries only to names that hold "flash"


class Layout(Protocol):
    """Says which tokens see which. It reaches the layers as a keyword, so checkpointing replays it."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """All four tensors are [tokens, heads, dim]."""


class Segment(NamedTuple):
    length: int
    prompt: int | None = None  # index of the segment that this one continues


def packed_layout(segments: Sequence[Segment], kernel: str, device: torch.device, compiled: bool = False) -> Layout:
    """One call of the kernel for the whole pack, or without a kernel one call of SDPA per segment."""
    if kernel == SDPA and not compiled:
        return SegmentLayout(segments)
    starts = np.cumsum([0, *(segment.length for segment in segments)])
    own = [np.arange(start, start + segment.length) for start, segment in zip(starts, segments, strict=False)]
    seen = [
        rows if segment.prompt is None else np.concatenate([own[segment.prompt], rows])
        for segment, rows in zip(segments, own, strict=True)
    ]
    cu_seqlens = np.stack([starts, np.cumsum([0, *map(len, seen)])])
    return Varlen.of(np.concatenate(seen), cu_seqlens, causal=True, kernel=kernel, device=device)


class SegmentLayout:
    """In plain autograd, which spares SDPA the second forward pass that it needs inside the custom op."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self._masks: dict[tuple[int, int], Tensor] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # One split has one backward. Slices would each allocate a gradient as long as the pack.
        lengths = [segment.length for segment in self.segments]
        queries, keys, values = (each.split(lengths) for each in (query, key, value))
        outputs = []
        for index, (_, prompt) in enumerate(self.segments):
            seen_keys, seen_values, mask = keys[index], values[index], None
            if prompt is not None:
                seen_keys, seen_values = torch.cat([keys[prompt], seen_keys]), torch.cat([values[prompt], seen_values])
                mask = self._response_mask(queries[index], seen_keys)
            outputs.append(sdpa(queries[index], seen_keys, seen_values, mask, causal=True, scale=scale))
        return torch.cat(outputs)

    def _response_mask(self, query: Tensor, key: Tensor) -> Tensor:
        if (len(query), len(key)) not in self._masks:
            self._masks[len(query), len(key)] = bottom_right_mask(query, key)
        return self._masks[len(query), len(key)]


def dense_attention(
    segments: Sequence[Segment], query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool = True
) -> Tensor:
    """The definition, with a mask over the whole pack. Only for checking the kernels."""
    owner = torch.tensor([index for index, each in enumerate(segments) for _ in range(each.length)])
    prompt = torch.tensor([-1 if each.prompt is None else each.prompt for each in segments])[owner]
    visible = ((owner[:, None] == owner) | (prompt[:, None] == owner)).to(query.device)
    visible = visible.tril() if causal else visible
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)


def _packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, layout: Layout, **_: Any
) -> tuple[Tensor, None]:
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))  # from [1, heads, tokens, dim]
    # Only an engine's cache needs the layer's number. A graph that read it would serve that one layer.
    layer = 0 if torch.compiler.is_compiling() else module.layer_idx
    return layout.attend(layer, query, key, value, scaling)[None], None


def _tower_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Layout | None, **options: Any
) -> tuple[Tensor, None]:
    """The windows arrive in place of the one argument that a family's blocks pass through: a mask, or boundaries."""
    windows = options["cu_seq_lens_q"] if attention_mask is None else attention_mask
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    return windows.attend(0, query, key, value, options["scaling"])[None], None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
AttentionInterface.register(TOWER_ATTENTION, _tower_attention)
