"""Attention over sequences that lie end to end, as one custom op.

torch.compile does not look inside a custom op. So a layer is one graph, whichever kernel runs and however many
sequences there are. Compiled graphs are cached with the op's signature and backward formula in them: after changing
either, raise the version in `compiling.py`.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from easyr1.models.device_ops import to_device
from easyr1.models.kernels import CAUSAL, KERNELS, SDPA, WIDEST_HEAD, Mask, Sequences


@dataclass(frozen=True)
class Varlen:
    """An `Attention` for a variable-length kernel, which takes separate sequences of queries and of keys.

    A kernel cannot share keys between sequences, so each response's keys are gathered behind a copy of its prompt's.
    For a prompt of 3 tokens with responses of 2 and 1:

        queries       0 1 2 | 3 4       | 5
        key_rows      0 1 2 | 0 1 2 3 4 | 0 1 2 5
        cu_seqlens    [[0, 3, 5, 6], [0, 3, 8, 12]]
    """

    key_rows: Tensor  # int64 [keys seen by all sequences]
    cu_seqlens: Tensor  # int32 [2, sequences + 1], among the queries and among `key_rows`
    host_cu_seqlens: Tensor  # the same on the CPU, where reading it does not wait for the GPU
    causal: bool
    kernel: str

    @classmethod
    def of(
        cls, key_rows: np.ndarray, cu_seqlens: np.ndarray, causal: bool, kernel: str, device: torch.device
    ) -> "Varlen":
        """Create one on `device` from arrays on the host."""
        on_host = torch.tensor(cu_seqlens, dtype=torch.int32)
        return cls(to_device(key_rows, device), to_device(on_host.clone(), device), on_host, causal, kernel)

    @classmethod
    def of_windows(cls, cu_seqlens: np.ndarray, kernel: str, device: torch.device) -> "Varlen":
        """The layout of a vision tower, where every patch sees its whole window. `cu_seqlens` is [windows + 1]."""
        return cls.of(np.arange(cu_seqlens[-1]), np.stack([cu_seqlens, cu_seqlens]), False, kernel, device)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.key_rows, self.cu_seqlens, self.host_cu_seqlens]

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Mask = CAUSAL
    ) -> Tensor:
        """All four tensors are [tokens, heads, dim]."""
        kernel = self.kernel if query.shape[2] <= WIDEST_HEAD else SDPA
        return _attention(query, key, value, *self.tensors, scale, self.causal, mask.window, kernel)[0]


def repeat_key_heads(states: Tensor, query: Tensor) -> Tensor:
    """Keys or values [tokens, key heads, dim], with each head repeated until there is one per query head."""
    return states.repeat_interleave(query.shape[1] // states.shape[1], dim=1)


def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """torch's attention on one sequence. All four tensors are [tokens, heads, dim]."""
    if query.is_cuda:  # grouped queries would select the kernel that stores every score
        key, value = repeat_key_heads(key, query), repeat_key_heads(value, query)
    query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
    output = scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal and mask is None, scale=scale, enable_gqa=not query.is_cuda
    )
    return output[0].transpose(0, 1)


def additive_mask(query: Tensor, key: Tensor, mask: Mask) -> Tensor | None:
    """The mask as [queries, keys] of 0 and -inf, or None if SDPA's own `is_causal` means the same.

    That takes the queries for the first of the keys, whereas here they are the last.
    """
    earlier = len(key) - len(query)
    cuts_past = 0 < mask.window < len(key)
    if not cuts_past and not (mask.causal and earlier):
        return None
    hidden = query.new_full((len(query), len(key)), -torch.inf)
    if not cuts_past:
        return hidden.triu(earlier + 1)
    past = hidden.tril(earlier - mask.window)
    return past + hidden.triu(earlier + 1) if mask.causal else past


def _sdpa_by_sequence(qkv: list[Tensor], host_cu_seqlens: Tensor, scale: float, mask: Mask) -> Tensor:
    """What a variable-length kernel computes, with one call of SDPA per sequence."""
    query_lengths, key_lengths = host_cu_seqlens.diff().tolist()
    queries, keys, values = qkv[0].split(query_lengths), qkv[1].split(key_lengths), qkv[2].split(key_lengths)
    outputs = []
    for query, key, value in zip(queries, keys, values, strict=True):
        outputs.append(sdpa(query, key, value, additive_mask(query, key, mask), mask.causal, scale))
    return torch.cat(outputs)


def _gather_keys(query: Tensor, key: Tensor, value: Tensor, key_rows: Tensor) -> list[Tensor]:
    """Query, key and value, with the last two gathered by `key_rows`. The copies last for this call only."""
    if len(query) == len(key_rows) == len(key):  # every sequence sees its own keys alone
        return [query, key, value]
    return [query, key.index_select(0, key_rows), value.index_select(0, key_rows)]


def _sequences(cu_seqlens: Tensor, host_cu_seqlens: Tensor) -> Sequences:
    max_seqlen_q, max_seqlen_k = host_cu_seqlens.diff().amax(1).tolist()
    return Sequences(cu_seqlens[0], cu_seqlens[1], max_seqlen_q, max_seqlen_k)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_rows: Tensor,
    cu_seqlens: Tensor,
    host_cu_seqlens: Tensor,
    scale: float,
    causal: bool,
    window: int,
    kernel: str,
) -> tuple[Tensor, Tensor]:
    """The op `easyr1::attention`. Returns the output [tokens, heads, dim] and the log-sum-exp [heads, tokens]."""
    qkv, mask = _gather_keys(query, key, value, key_rows), Mask(causal, window)
    if kernel == SDPA:
        output = _sdpa_by_sequence(qkv, host_cu_seqlens, scale, mask)
        log_sum_exp = _forward_shapes(query)[1].zero_()  # only its shape matters
    else:
        output, log_sum_exp = KERNELS[kernel].forward(qkv, _sequences(cu_seqlens, host_cu_seqlens), scale, mask)
    return output.contiguous(), log_sum_exp.contiguous()


def backward(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_rows: Tensor,
    cu_seqlens: Tensor,
    host_cu_seqlens: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    scale: float,
    causal: bool,
    window: int,
    kernel: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The op `easyr1::attention_backward`: the gradients of query, key and value, given the output's, `upstream`."""
    qkv, mask = _gather_keys(query, key, value, key_rows), Mask(causal, window)
    if kernel == SDPA:  # it hands out no log-sum-exp, so it runs again
        gradients = torch.func.vjp(lambda *args: _sdpa_by_sequence([*args], host_cu_seqlens, scale, mask), *qkv)[1]
        grad_query, grad_key, grad_value = gradients(upstream)
    else:
        sequences = _sequences(cu_seqlens, host_cu_seqlens)
        saved = [*qkv, output, log_sum_exp]
        grad_query, grad_key, grad_value = KERNELS[kernel].backward(
            upstream.contiguous(), saved, sequences, scale, mask
        )
    if qkv[1] is not key:  # a prompt's keys get the sum over their copies
        grad_key, grad_value = (
            key.new_zeros(key.shape).index_add_(0, key_rows, gathered) for gathered in (grad_key, grad_value)
        )
    return grad_query.contiguous(), grad_key.contiguous(), grad_value.contiguous()


def _forward_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


def _backward_shapes(_upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.options = inputs[6:]
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, upstream: Tensor, _grad_log_sum_exp: Tensor) -> tuple[Tensor | None, ...]:
    return *_attention_backward(upstream, *ctx.saved_tensors, *ctx.options), *itertools.repeat(None, 7)


_attention = torch.library.custom_op("easyr1::attention", forward, mutates_args=())
_attention.register_fake(_forward_shapes)
_attention.register_autograd(_gradients, setup_context=_save)
_attention_backward = torch.library.custom_op("easyr1::attention_backward", backward, mutates_args=())
_attention_backward.register_fake(_backward_shapes)
