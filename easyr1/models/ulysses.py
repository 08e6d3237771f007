"""Sequence parallelism: each rank holds a slice of the tokens, and for attention all tokens of some heads."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from easyr1.models.attention import Layout


class UlyssesLayout:
    def __init__(self, whole: Layout, group: dist.ProcessGroup) -> None:
        self.whole = whole
        self.group = group

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        ranks = self.group.size()
        tokens, heads, dim = query.shape
        key_heads = key.shape[1]
        # Copy key heads until the ranks divide them, and pad each one's queries until the copies divide those.
        copies = ranks // math.gcd(ranks, key_heads)
        per_key = heads // key_heads
        if copies > 1:
            query = pad(query.reshape(tokens, key_heads, per_key, dim), (0, 0, 0, -per_key % copies))
            key, value = (each.repeat_interleave(copies, dim=1) for each in (key, value))

        parts = [each.reshape(tokens, ranks, -1, dim).transpose(0, 1) for each in (query, key, value)]
        received = _AllToAll.apply(torch.cat(parts, dim=2), self.group).flatten(0, 1)  # [all tokens, my heads, dim]
        query, key, value = received.split([part.shape[2] for part in parts], dim=1)
        output = self.whole.attend(layer, query, key, value, scale)
        output = _AllToAll.apply(output.reshape(ranks, tokens, -1, dim), self.group).transpose(0, 1)
        return output.reshape(tokens, key_heads, -1, dim)[:, :, :per_key].reshape(tokens, heads, dim)


class _AllToAll(torch.autograd.Function):
    """Row r of [ranks, ...] goes to rank r."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, rows = group, rows.contiguous()
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


def exchange_rows(rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    """Send consecutive runs of rows to each rank. Gradients return to the sender."""
    return _ExchangeRows.apply(rows, sent, received, group)


class _ExchangeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = (received, sent, group)
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _ExchangeRows.apply(gradient, *ctx.way_back), None, None, None


def sum_over_ranks(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    """For a result that every rank goes on to use alike: each keeps the gradient of its own part only."""
    total = part.detach().clone()
    dist.all_reduce(total, group=group)
    return total + (part - part.detach())
