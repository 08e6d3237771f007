"""Sequence parallelism: each rank holds a slice of the tokens, and for attention all tokens of some heads."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import GroupName, _resolve_process_group
from torch.nn.functional import pad

from easyr1.models.attention import Layout


@dataclass(frozen=True)
class UlyssesLayout:
    whole: Layout
    ranks: int
    group_name: str  # since a custom op takes no process group

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        ranks = self.ranks
        tokens, heads, dim = query.shape
        key_heads = key.shape[1]
        # Copy key heads until the ranks divide them, and pad each one's queries until the copies divide those.
        copies = ranks // math.gcd(ranks, key_heads)
        per_key = heads // key_heads
        if copies > 1:
            query = pad(query.reshape(tokens, key_heads, per_key, dim), (0, 0, 0, -per_key % copies))
            key, value = (each.repeat_interleave(copies, dim=1) for each in (key, value))

        parts = [each.reshape(tokens, ranks, -1, dim).transpose(0, 1) for each in (query, key, value)]
        received = _all_to_all(torch.cat(parts, dim=2), self.group_name).flatten(0, 1)  # [all tokens, my heads, dim]
        query, key, value = received.split([part.shape[2] for part in parts], dim=1)
        output = self.whole.attend(layer, query, key, value, scale)
        output = _all_to_all(output.reshape(ranks, tokens, -1, dim), self.group_name).transpose(0, 1)
        return output.reshape(tokens, key_heads, -1, dim)[:, :, :per_key].reshape(tokens, heads, dim)


def all_to_all(rows: Tensor, group_name: str) -> Tensor:
    """Row r of [ranks, ...] goes to rank r. It is a custom op so that a compiled layer stays one graph."""
    if _exchanging.is_off:
        return rows.clone(memory_format=torch.contiguous_format)
    received = rows.new_empty(rows.shape)
    dist.all_to_all_single(received, rows.contiguous(), group=_resolve_process_group(GroupName(group_name)))
    return received


def _remember_group(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.group_name = inputs[1]


_all_to_all = torch.library.custom_op("easyr1::all_to_all", all_to_all, mutates_args=())
_all_to_all.register_fake(lambda rows, _: rows.new_empty(rows.shape))
_all_to_all.register_autograd(
    lambda ctx, gradient: (_all_to_all(gradient, ctx.group_name), None), setup_context=_remember_group
)
_exchanging = SimpleNamespace(is_off=False)


@contextmanager
def without_exchanges() -> Iterator[None]:
    """Each rank gets back what it sends. A start-up check that fails on one rank then leaves no other waiting."""
    _exchanging.is_off = True
    try:
        yield
    finally:
        _exchanging.is_off = False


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
