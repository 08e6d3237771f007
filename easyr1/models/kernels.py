"""The variable-length attention kernels of a GPU."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class Boundaries(NamedTuple):
    """Where each sequence starts among the queries and the keys (int32 [sequences + 1]), and the longest ones."""

    queries: Tensor
    keys: Tensor
    longest_query: int
    longest_key: int


@dataclass(frozen=True)
class VarlenKernel:
    """`attend(query, key, value, boundaries, scale, causal)` on [tokens, heads, dim]. Causal is bottom-right."""

    name: str
    attend: Callable[[Tensor, Tensor, Tensor, Boundaries, float, bool], Tensor]


def varlen_kernel(device: torch.device, dtype: torch.dtype) -> VarlenKernel | None:
    """flash-attn, else torch's own kernel. None where neither runs, which leaves SDPA."""
    if device.type != "cuda" or dtype == torch.float32:
        return None
    return _installed_kernel() if torch.cuda.get_device_capability(device) >= (8, 0) else None


@cache
def _installed_kernel() -> VarlenKernel:
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:  # also a build for another torch
        return _torch_kernel()

    def attend(query: Tensor, key: Tensor, value: Tensor, bounds: Boundaries, scale: float, causal: bool) -> Tensor:
        return flash_attn_varlen_func(query, key, value, *bounds, softmax_scale=scale, causal=causal)

    return VarlenKernel("flash-attn", attend)


def _torch_kernel() -> VarlenKernel:
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 has no such flag, and takes grouped queries without it.
    grouped = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

    def attend(query: Tensor, key: Tensor, value: Tensor, bounds: Boundaries, scale: float, causal: bool) -> Tensor:
        window = (-1, 0) if causal else (-1, -1)
        return varlen_attn(query, key, value, *bounds, scale=scale, window_size=window, **grouped)  # type: ignore

    return VarlenKernel("torch varlen", attend)
