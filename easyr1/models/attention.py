"""Attention over a pack: a prompt attends to itself, and each response to its prompt and itself."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from easyr1.messages import UserError
from easyr1.models.kernels import Boundaries, varlen_kernel

PACKED_ATTENTION = "easyr1_packed"
TOWER_ATTENTION = "easyr1_flash_tower"  # towers pass their window boundaries only to names that hold "flash"


class Layout(Protocol):
    """Says which tokens see which. It reaches the layers as a keyword, so checkpointing replays it."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """All four tensors are [tokens, heads, dim]."""


class Segment(NamedTuple):
    length: int
    prompt: int | None = None  # index of the segment that this one continues


class PackedLayout:
    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.segments = segments
        self.device = device
        self.lengths = [segment.length for segment in segments]
        self._masks: dict[tuple[int, int], Tensor] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        kernel = varlen_kernel(self.device, query.dtype)
        if kernel is None:
            return self._attend_by_segment(query, key, value, scale)
        key_rows, boundaries = self.varlen_arguments
        if key_rows is not None:
            key, value = key.index_select(0, key_rows), value.index_select(0, key_rows)
        return kernel.attend(query, key, value, boundaries, scale, True)

    @cached_property
    def varlen_arguments(self) -> tuple[Tensor | None, Boundaries]:
        """Rows that put each response's prompt in front of its own keys, and the boundaries that result."""
        starts = np.cumsum([0, *self.lengths])
        own = [np.arange(start, start + length) for start, length in zip(starts, self.lengths, strict=False)]
        seen = [
            rows if segment.prompt is None else np.concatenate([own[segment.prompt], rows])
            for segment, rows in zip(self.segments, own, strict=True)
        ]
        key_starts = np.cumsum([0, *map(len, seen)])
        edges = (torch.tensor(each, dtype=torch.int32, device=self.device) for each in (starts, key_starts))
        key_rows = torch.tensor(np.concatenate(seen), device=self.device) if key_starts[-1] > starts[-1] else None
        return key_rows, Boundaries(next(edges), next(edges), max(self.lengths), max(map(len, seen)))

    def _attend_by_segment(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # One split has one backward. Slices would each allocate a gradient as long as the pack.
        queries, keys, values = (each.split(self.lengths) for each in (query, key, value))
        outputs = []
        for index, (length, prompt) in enumerate(self.segments):
            seen_keys, seen_values, mask = keys[index], values[index], None
            if prompt is not None:
                seen_keys, seen_values = torch.cat([keys[prompt], seen_keys]), torch.cat([values[prompt], seen_values])
                mask = self._response_mask(length, len(seen_keys), query.dtype)
            outputs.append(_sdpa(queries[index], seen_keys, seen_values, mask, scale))
        return torch.cat(outputs)

    def _response_mask(self, queries: int, keys: int, dtype: torch.dtype) -> Tensor:
        if (queries, keys) not in self._masks:
            hidden = torch.full((queries, keys), -torch.inf, dtype=dtype, device=self.device)
            self._masks[queries, keys] = hidden.triu(keys - queries + 1)
        return self._masks[queries, keys]


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if query.is_cuda:  # grouped queries would select the kernel that stores every score
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    output = scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=not query.is_cuda
    )
    return output[0].transpose(0, 1)


def dense_attention(segments: Sequence[Segment], query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """The definition, with a mask over the whole pack. Only for checking the kernels."""
    owner = torch.tensor([index for index, each in enumerate(segments) for _ in range(each.length)])
    prompt = torch.tensor([-1 if each.prompt is None else each.prompt for each in segments])[owner]
    visible = ((owner[:, None] == owner) | (prompt[:, None] == owner)).tril().to(query.device)
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)


def check_kernel(device: torch.device, dtype: torch.dtype, head_dim: int) -> None:
    """Compare this machine's kernel with the definition, forward and backward, before anything is trained."""
    segments = [Segment(37), Segment(5, 0), Segment(1, 0), Segment(70, 0), Segment(3), Segment(9, 4)]
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (
        torch.randn(125, heads, head_dim, generator=generator).to(device, dtype) for heads in (4, 2, 2, 4)
    )
    results = []
    for exact in (False, True):
        query, key, value = (each.to(torch.float32 if exact else dtype).requires_grad_() for each in inputs)
        if exact:
            output = dense_attention(segments, query, key, value, head_dim**-0.5)
        else:
            output = PackedLayout(segments, device).attend(0, query, key, value, head_dim**-0.5)
        results.append([output, *torch.autograd.grad(output, (query, key, value), upstream.to(output.dtype))])
    errors = [(ours.float() - true).norm() / true.norm() for ours, true in zip(*results, strict=True)]
    error = torch.stack(errors).max().item()
    if not error < (2e-3 if dtype == torch.float32 else 3e-2):
        kernel = varlen_kernel(device, dtype)
        raise UserError(
            f"The attention kernel ({kernel.name if kernel else 'SDPA'}) is wrong on this machine: its relative error "
            f"is {error:.2g}. Uninstall or rebuild flash-attn, or set worker.actor.padding_free=false."
        )


def _packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, layout: Layout, **_: Any
) -> tuple[Tensor, None]:
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))  # from [1, heads, tokens, dim]
    return layout.attend(module.layer_idx, query, key, value, scaling)[None], None


def _tower_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, None]:
    kernel = varlen_kernel(query.device, query.dtype)
    assert kernel is not None
    edges, longest = options["cu_seq_lens_q"].int(), int(options["max_length_q"])
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    windows = Boundaries(edges, edges, longest, longest)
    return kernel.attend(query, key, value, windows, options["scaling"], False)[None], None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
AttentionInterface.register(TOWER_ATTENTION, _tower_attention)
