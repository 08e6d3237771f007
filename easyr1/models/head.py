"""The language-model head: from hidden states to log-probs, without ever holding a [tokens, vocabulary] tensor.

A head returns the fields of `TokenScores` stacked as [tokens, 4], so that they cross ranks and reach the host as one
tensor. The learner gives the columns their names back before anything else reads them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from easyr1.models.compiling import mark_tokens, run_compiled
from easyr1.models.device_ops import matmul
from easyr1.records import TokenScores

BANNED_LOGIT = -1e9  # finite, so that probability times log-probability is 0 and not NaN
_CHUNK_ELEMENTS = {"cpu": 2**23, "cuda": 2**28}
_TYPICAL_ROWS = 1024


@dataclass(frozen=True)
class Distribution:
    """How logits become the policy's probabilities. `top_k` and `top_p` only shape what the engine samples from."""

    temperature: float
    banned_ids: Tensor
    top_k: int = -1
    top_p: float = 1.0

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1

    def log_probs(self, logits: Tensor) -> Tensor:
        """[rows, vocabulary] logits to float32 log-probs, at the temperature and without the banned ids."""
        scaled = logits.float() / self.temperature
        if torch.compiler.is_compiling():  # a mask fuses, whereas writing by index would store `scaled`
            banned = scaled.new_zeros(scaled.shape[1], dtype=torch.bool).index_fill(0, self.banned_ids, True)
            return scaled.masked_fill(banned, BANNED_LOGIT).log_softmax(-1)
        return scaled.index_fill_(1, self.banned_ids, BANNED_LOGIT).log_softmax(-1)

    def kept(self, log_probs: Tensor) -> Tensor:
        """A mask [rows, vocabulary] of the tokens that survive top-k and then top-p."""
        count = min(self.top_k, log_probs.shape[1]) if self.top_k > 0 else log_probs.shape[1]
        best = log_probs.topk(count).values
        if self.top_p < 1:
            probs = best.softmax(-1)
            last = (probs.cumsum(-1) - probs < self.top_p).sum(-1, keepdim=True) - 1
            return log_probs >= best.gather(1, last)
        return log_probs >= best[:, -1:]


class HeadInput(NamedTuple):
    """The logits before they are multiplied out: `hidden @ weight.T`. Without a weight, `hidden` is the logits."""

    hidden: Tensor  # [tokens, hidden]
    weight: Tensor | None  # [vocabulary, hidden]
    cap: float | None = None  # a soft cap on the matmul

    def logits(self, rows: slice) -> Tensor:
        """These rows' logits. With a weight, they have no gradient."""
        if self.weight is None:
            return self.hidden[rows]
        logits = matmul(self.hidden[rows], self.weight)
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits


# (the policy's logits, the sampled ids [tokens], the reference's logits if the full KL is needed) -> [tokens, outputs]
Head = Callable[[HeadInput, Tensor, HeadInput | None], Tensor]


def value_head(head: HeadInput, targets: Tensor, reference: HeadInput | None = None) -> Tensor:
    """The critic's head: float32 values [tokens, 1]."""
    return head.hidden.float() if head.weight is None else head.hidden.float() @ head.weight.float().T


def score_logits(logits: Tensor, targets: Tensor, distribution: Distribution, ref_logits: Tensor | None) -> Tensor:
    """The head in plain autograd: logits [tokens, vocabulary] to the fields of `TokenScores`, as [tokens, 4]."""
    log_probs = distribution.log_probs(logits)
    probs = log_probs.exp()
    sampled = log_probs.gather(1, targets[:, None])[:, 0]
    full_kl = log_kept_mass = torch.zeros_like(sampled)
    if ref_logits is not None:
        full_kl = (probs * (log_probs - distribution.log_probs(ref_logits))).sum(-1)
    if distribution.truncates:
        log_kept_mass = (probs.detach() * distribution.kept(log_probs.detach())).sum(-1).log()
    return torch.stack([sampled, -(probs * log_probs).sum(-1), full_kl, log_kept_mass], dim=1)


def _logit_gradient(
    logits: Tensor,
    targets: Tensor,
    distribution: Distribution,
    ref_logits: Tensor | None,
    upstream: Tensor,
    entropy: bool,
) -> Tensor:
    """The gradient of `score_logits`, written out so that it needs few [rows, vocabulary] temporaries."""
    log_probs = distribution.log_probs(logits)
    probs = log_probs.exp()
    grad_log_prob, grad_entropy, grad_kl, _ = (upstream / distribution.temperature).split(1, dim=1)
    factor = -grad_log_prob
    if entropy:
        factor = factor - grad_entropy * (log_probs - (probs * log_probs).sum(-1, keepdim=True))
    if ref_logits is not None:
        ratio = log_probs - distribution.log_probs(ref_logits)
        factor = factor + grad_kl * (ratio - (probs * ratio).sum(-1, keepdim=True))
    if torch.compiler.is_compiling():  # for the same reason as in `Distribution.log_probs`
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        return (probs * factor + is_target * grad_log_prob).to(logits.dtype)
    return probs.mul_(factor).scatter_add_(1, targets[:, None], grad_log_prob).to(logits.dtype)


@dataclass(frozen=True)
class ChunkedHead:
    """`score_logits` over a few rows at a time. The backward pass computes each chunk's logits again."""

    distribution: Distribution
    entropy_gradient: bool = False  # it costs a pass over the logits, so it is left out unless the loss needs it
    compile: bool = False

    def __call__(self, head: HeadInput, targets: Tensor, reference: HeadInput | None = None) -> Tensor:
        if head.weight is None:
            ref_logits = reference.logits(slice(None)) if reference else None
            return score_logits(head.hidden, targets, self.distribution, ref_logits)
        return _Chunked.apply(head.hidden, head.weight, head.cap, targets, reference, self)

    def run(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Call `score_logits` or its gradient on a chunk, compiled if asked. Each tensor has a row per token."""
        if not self.compile or len(arguments[0]) < 2:
            return function(*arguments)
        # The first chunk may be a whole tensor, and the others views of one. A copy always looks the same.
        arguments = tuple(value.clone() if _is_view(value) else value for value in arguments)
        mark_tokens((value for value in arguments if isinstance(value, Tensor)), dim=0, typical=_TYPICAL_ROWS)
        return run_compiled(function, *arguments)


def _is_view(argument: object) -> bool:
    return isinstance(argument, Tensor) and argument._base is not None


def _chunks(head: HeadInput, reference: HeadInput | None) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Each chunk's rows, its logits and the reference's."""
    assert head.weight is not None
    size = max(1, _CHUNK_ELEMENTS[head.hidden.device.type] // len(head.weight))
    for start in range(0, len(head.hidden), size):
        rows = slice(start, start + size)
        yield rows, head.logits(rows), reference.logits(rows) if reference else None


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        cap: float | None,
        targets: Tensor,
        reference: HeadInput | None,
        head: ChunkedHead,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.cap, ctx.reference, ctx.head = cap, reference, head
        scores = hidden.new_empty(len(hidden), len(TokenScores._fields), dtype=torch.float32)
        for rows, logits, ref_logits in _chunks(HeadInput(hidden, weight, cap), reference):
            scores[rows] = head.run(score_logits, logits, targets[rows], head.distribution, ref_logits)
        return scores

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        head, trains_weight = ctx.head, ctx.needs_input_grad[1]
        grad_hidden = torch.empty_like(hidden)
        grad_weight = None
        for rows, logits, ref_logits in _chunks(HeadInput(hidden, weight, ctx.cap), ctx.reference):
            arguments = (targets[rows], head.distribution, ref_logits, upstream[rows], head.entropy_gradient)
            grad_logits = head.run(_logit_gradient, logits, *arguments)
            if ctx.cap:  # the slope of tanh is 1 - tanh^2
                grad_logits = torch.ops.aten.tanh_backward(grad_logits, logits.div_(ctx.cap))
            grad_hidden[rows] = matmul(grad_logits, weight.T)
            if trains_weight:  # summing many chunks in half precision would lose the small ones
                part = matmul(grad_logits.T, hidden[rows].T)
                grad_weight = part.float() if grad_weight is None else grad_weight.add_(part)
                del part
        if trains_weight:  # a Ulysses rank may hold no response token
            grad_weight = torch.zeros_like(weight) if grad_weight is None else grad_weight.to(weight.dtype)
        return grad_hidden, grad_weight, None, None, None, None
