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

from easyr1.models.kernels import KERNELS, SDPA, Sequences
from easyr1.models.transfers import to_device


@dataclass(frozen=True)
class Varlen:
    """Which keys each run of queries sees. A prompt of 3 tokens with responses of 2 and 1 is:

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
        on_host = torch.tensor(cu_seqlens, dtype=torch.int32)
        return cls(to_device(key_rows, device), to_device(on_host.clone(), device), on_host, causal, kernel)

    @classmethod
    def of_windows(cls, cu_seqlens: np.ndarray, kernel: str, device: torch.device) -> "Varlen":
        """A vision tower's: every patch sees its whole window."""
        return cls.of(np.arange(cu_seqlens[-1]), np.stack([cu_seqlens, cu_seqlens]), False, kernel, device)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.key_rows, self.cu_seqlens, self.host_cu_seqlens]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """All four tensors are [tokens, heads, dim]."""
        return _attention(query, key, value, *self.tensors, scale, self.causal, self.kernel)[0]


def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """torch's attention on one sequence. All four tensors are [tokens, heads, dim]."""
    if query.is_cuda:  # grouped queries would select the kernel that stores every score
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    output = scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal and mask is None, scale=scale, enable_gqa=not query.is_cuda
    )
    return output[0].transpose(0, 1)


def bottom_right_mask(query: Tensor, key: Tensor) -> Tensor:
    """Causal, for queries that are the last of the keys. SDPA's own causal mask takes them for the first."""
    return query.new_full((len(query), len(key)), -torch.inf).triu(len(key) - len(query) + 1)


def _sdpa_by_sequence(qkv: list[Tensor], host_cu_seqlens: Tensor, scale: float, causal: bool) -> Tensor:
    query_lengths, key_lengths = host_cu_seqlens.diff().tolist()
    outputs = []
    for query, key, value in zip(
        qkv[0].split(query_lengths), *(each.split(key_lengths) for each in qkv[1:]), strict=True
    ):
        mask = bottom_right_mask(query, key) if causal and len(key) > len(query) else None
        outputs.append(sdpa(query, key, value, mask, causal, scale))
    return torch.cat(outputs)


def _with_prompts(query: Tensor, key: Tensor, value: Tensor, key_rows: Tensor) -> list[Tensor]:
    """Each response gets a copy of its prompt's keys and values. The copies last for this call only."""
    if len(key_rows) == len(key):
        return [query, key, value]
    return [query, key.index_select(0, key_rows), value.index_select(0, key_rows)]


def _sequences(cu_seqlens: Tensor, host_cu_seqlens: Tensor) -> Sequences:
    return Sequences(cu_seqlens[0], cu_seqlens[1], *host_cu_seqlens.diff().amax(1).tolist())


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_rows: Tensor,
    cu_seqlens: Tensor,
    host_cu_seqlens: Tensor,
    scale: float,
    causal: bool,
    kernel: str,
) -> tuple[Tensor, Tensor]:
    qkv = _with_prompts(query, key, value, key_rows)
    if kernel == SDPA:
        output, log_sum_exp = _sdpa_by_sequence(qkv, host_cu_seqlens, scale, causal), _forward_shapes(query)[1].zero_()
    else:
        output, log_sum_exp = KERNELS[kernel].forward(qkv, _sequences(cu_seqlens, host_cu_seqlens), scale, causal)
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
    kernel: str,
) -> tuple[Tensor, Tensor, Tensor]:
    qkv = _with_prompts(query, key, value, key_rows)
    if kernel == SDPA:  # it hands out no log-sum-exp, so it runs again
        gradients = torch.func.vjp(lambda *each: _sdpa_by_sequence([*each], host_cu_seqlens, scale, causal), *qkv)[1]
        of_query, of_key, of_value = gradients(upstream)
    else:
        sequences, saved = _sequences(cu_seqlens, host_cu_seqlens), [*qkv, output, log_sum_exp]
        of_query, of_key, of_value = KERNELS[kernel].backward(upstream.contiguous(), saved, sequences, scale, causal)
    if len(key_rows) > len(key):  # a prompt's keys get the sum over their copies
        of_key, of_value = (key.new_zeros(key.shape).index_add_(0, key_rows, each) for each in (of_key, of_value))
    return of_query.contiguous(), of_key.contiguous(), of_value.contiguous()


def _forward_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


def _backward_shapes(_upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in (query, key, value))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.options = inputs[6:]
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, upstream: Tensor, _of_log_sum_exp: Tensor) -> tuple[Tensor | None, ...]:
    return *_attention_backward(upstream, *ctx.saved_tensors, *ctx.options), *itertools.repeat(None, 6)


_attention = torch.library.custom_op("easyr1::attention", forward, mutates_args=())
_attention.register_fake(_forward_shapes)
_attention.register_autograd(_gradients, setup_context=_save)
_attention_backward = torch.library.custom_op("easyr1::attention_backward", backward, mutates_args=())
_attention_backward.register_fake(_backward_shapes)
