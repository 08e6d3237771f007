"""The gated delta rule, from "Gated Delta Networks" (Yang et al., 2024, arXiv:2412.06464), and its two kernels.

Each value head keeps a state S [key dim, value dim]. With unit-length q and k, every token does:

    S = exp(log_decay) * S                forget
    S = S + k (beta * (v - k @ S))        move what S recalls for k towards v
    output = q @ S / sqrt(key dim)
"""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from easyr1.models.device_ops import to_device

IN_TORCH = "torch"
FLA = "flash-linear-attention"
_CHUNK = 64
_FORGOTTEN = -30.0  # a log-decay below which nothing is left in fp32. Smaller factors give slow denormal numbers.


class RuleInput(NamedTuple):
    """The rule's inputs. Each key head serves `value heads // key heads` adjacent value heads."""

    query: Tensor  # [tokens, key heads, key dim], of any length
    key: Tensor
    value: Tensor  # [tokens, value heads, value dim]
    log_decay: Tensor  # float32 [tokens, value heads]
    beta: Tensor  # [tokens, value heads]


class Runs:
    """Sequences that lie end to end, in the forms that the kernels need. Each form is made once, for all layers."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.device = np.array(lengths), device
        self.host_cu_seqlens = torch.tensor(np.cumsum([0, *lengths]))

    @cached_property
    def cu_seqlens(self) -> Tensor:
        return to_device(self.host_cu_seqlens.clone(), self.device)

    @cached_property
    def chunks(self) -> "Chunks":
        """Each sequence cut into chunks: all first chunks, then all second ones, with the longest sequence in front."""
        order = np.argsort(-self.lengths, kind="stable")
        lengths, starts, tokens = self.lengths[order], self.host_cu_seqlens.numpy()[order], self.lengths.sum()
        rounds = []
        for first in range(0, lengths[0], _CHUNK):
            live, places = lengths > first, first + np.arange(_CHUNK)
            rounds.append(np.where(places < lengths[live, None], starts[live, None] + places, tokens))
        rows = np.concatenate(rounds).flatten()
        arrays = rows, np.argsort(rows)[:tokens], order, np.argsort(order)
        return Chunks([len(each) for each in rounds], *(to_device(array, self.device) for array in arrays))


class Chunks(NamedTuple):
    """How `Runs` are cut into chunks, so that round r of a loop takes chunk r of every sequence that has one."""

    per_round: list[int]
    rows: Tensor  # int64 [chunks x 64]: each place's token, or one past the last token for padding
    places: Tensor  # int64 [tokens]: the inverse
    longest_first: Tensor  # int64 [sequences]
    given_order: Tensor  # the inverse


def _per_value_head(inputs: RuleInput) -> RuleInput:
    """In fp32, with query and key normalised and repeated, and the query scaled."""
    query, key, value, log_decay, beta = (tensor.float() for tensor in inputs)
    query = query * ((query.square().sum(-1, keepdim=True) + 1e-6) * query.shape[2]).rsqrt()
    key = key * (key.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    if (repeats := value.shape[1] // key.shape[1]) > 1:
        query, key = query.repeat_interleave(repeats, dim=1), key.repeat_interleave(repeats, dim=1)
    return RuleInput(query, key, value, log_decay, beta)


def rule_step(inputs: RuleInput, states: Tensor) -> Tensor:
    """One token of each of several sequences. It updates their `states` [rows, heads, key dim, value dim] in place."""
    query, key, value, log_decay, beta = _per_value_head(inputs)
    states.mul_(log_decay.exp()[:, :, None, None])
    update = beta[:, :, None, None] * (value[:, :, None] - key[:, :, None] @ states)
    states.addcmul_(key[:, :, :, None], update)
    return (query[:, :, None] @ states)[:, :, 0].to(inputs.value.dtype)


def rule_in_torch(inputs: RuleInput, runs: Runs, initial: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rule in fp32, a chunk of 64 tokens at a time. Only the products with the state are sequential.

    Within a chunk each token's update depends on the earlier ones, which is a triangular system. Padding has no key
    and no decay, so it leaves the state alone.
    """
    chunks = runs.chunks

    def chunked(tensor: Tensor) -> Tensor:  # [tokens, heads, dim] to [chunks, heads, 64, dim]
        padded = pad(tensor, (0, 0, 0, 0, 0, 1)).index_select(0, chunks.rows)
        return padded.unflatten(0, (-1, _CHUNK)).transpose(1, 2).contiguous()

    def factor(log_decay: Tensor) -> Tensor:
        return log_decay.masked_fill(log_decay < _FORGOTTEN, -torch.inf).exp()

    query, key, value, log_decay, beta = (chunked(torch.atleast_3d(tensor)) for tensor in _per_value_head(inputs))
    since_start = log_decay.cumsum(2)  # [chunks, heads, 64, 1]
    between = factor((since_start - since_start.mT).tril()).tril()  # [.., i, j]: the decay from token j to token i
    overlaps = beta * (key @ key.mT) * between
    identity = torch.eye(_CHUNK, device=key.device)
    solver = torch.linalg.solve_triangular(overlaps, identity * beta, upper=False, unitriangular=True)
    readout = (query @ key.mT) * between
    parts = query, key, value, solver, readout, factor(since_start), factor(since_start[:, :, -1:] - since_start)

    shape = len(runs.lengths), value.shape[1], key.shape[3], value.shape[3]
    states = key.new_zeros(shape) if initial is None else initial.index_select(0, chunks.longest_first)
    outputs, finals = [], []
    for round_parts in zip(*(part.split(chunks.per_round) for part in parts), strict=True):
        query, key, value, solver, readout, from_start, to_end = round_parts
        if len(query) < len(states):
            states, ended = states.split([len(query), len(states) - len(query)])
            finals.append(ended)
        updates = solver @ (value - from_start * (key @ states))
        outputs.append(from_start * (query @ states) + readout @ updates)
        states = from_start[:, :, -1:] * states + key.mT @ (to_end * updates)
    output = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, chunks.places)
    return output.to(inputs.value.dtype), torch.cat([states, *finals[::-1]]).index_select(0, chunks.given_order)


def rule_in_fla(inputs: RuleInput, runs: Runs, initial: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rule in flash-linear-attention's Triton kernels."""
    if importlib.util.find_spec("fla") is None:
        raise ImportError("it is not installed, and torch's kernel is far slower. Run: pip install 'easyr1[fla]'")
    output, final = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule(
        *(tensor[None] for tensor in inputs),
        initial_state=initial,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=runs.cu_seqlens,
        cu_seqlens_cpu=runs.host_cu_seqlens,
    )
    return output[0], final


# (inputs, their sequences, the initial states or None for zeros) -> (the output, shaped like the values; the final
# states). States are float32 [sequences, value heads, key dim, value dim], and gradients flow through both.
RULES: dict[str, Callable[[RuleInput, Runs, Tensor | None], tuple[Tensor, Tensor]]] = {
    FLA: rule_in_fla,
    IN_TORCH: rule_in_torch,
}


def fla_suits(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether flash-linear-attention is made for this device and dtype."""
    return device.type == "cuda" and dtype != torch.float32
