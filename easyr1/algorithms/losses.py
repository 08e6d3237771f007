"""The terms of a policy's loss, per token: the surrogate losses, and the KL from the reference with its weight."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from easyr1.config.schema import ActorConfig, AlgorithmConfig
from easyr1.messages import UserError
from easyr1.plugins import Script


@dataclass(frozen=True, eq=False)
class LossInputs:
    """A micro-batch of whole responses, end to end. Users' losses receive this, so the fields are public."""

    log_probs: Tensor  # [tokens], the only one with a gradient
    old_log_probs: Tensor  # [tokens]
    advantages: Tensor  # [tokens]
    sequence_index: Tensor  # int64 [tokens]: the response that each token belongs to
    sequence_lengths: Tensor  # [sequences]

    @property
    def log_ratio(self) -> Tensor:
        return self.log_probs - self.old_log_probs

    def sequence_mean(self, values: Tensor) -> Tensor:
        """[tokens] -> [tokens]: each value becomes the mean over its response."""
        sums = values.new_zeros(len(self.sequence_lengths)).index_add(0, self.sequence_index, values)
        return (sums / self.sequence_lengths.clamp(min=1))[self.sequence_index]


@dataclass(frozen=True, eq=False)
class TokenLoss:
    """A loss and its metrics, before any averaging."""

    loss: Tensor  # [tokens]
    metrics: dict[str, Tensor] = field(default_factory=dict)  # each [tokens], without a gradient


def default(inputs: LossInputs, actor: ActorConfig) -> TokenLoss:
    """PPO's clipped loss (arXiv 1707.06347), with DAPO's separate upper bound (arXiv 2503.14476)."""
    return _clipped(inputs.log_ratio, inputs.advantages, actor)


def gspo(inputs: LossInputs, actor: ActorConfig) -> TokenLoss:
    """The clipped loss on one length-normalised ratio per response (GSPO, arXiv 2507.18071)."""
    return _clipped(inputs.sequence_mean(inputs.log_ratio), inputs.advantages, actor)


def gspo_token(inputs: LossInputs, actor: ActorConfig) -> TokenLoss:
    """GSPO's ratio in value, but each token has its own gradient, so advantages may differ within a response."""
    own_gradient = inputs.log_probs - inputs.log_probs.detach()  # zero in value
    return _clipped(inputs.sequence_mean(inputs.log_ratio.detach()) + own_gradient, inputs.advantages, actor)


def cispo(inputs: LossInputs, actor: ActorConfig) -> TokenLoss:
    """REINFORCE with a clipped importance weight, so no token loses its gradient (MiniMax-M1, arXiv 2506.13585)."""
    weight = _clip(_ratio(inputs.log_ratio.detach()), actor)
    return TokenLoss(-inputs.advantages * weight * inputs.log_probs)


def sapo(inputs: LossInputs, actor: ActorConfig) -> TokenLoss:
    """A sigmoid gate on the ratio in place of the clip (SAPO, arXiv 2511.20347)."""
    tau = torch.full_like(inputs.log_probs, actor.tau_positive).masked_fill(inputs.advantages < 0, actor.tau_negative)
    return TokenLoss(-inputs.advantages * 4 / tau * torch.sigmoid(tau * (_ratio(inputs.log_ratio) - 1)))


def make_loss(actor: ActorConfig, plugin: Script | None = None) -> Callable[[LossInputs], TokenLoss]:
    """The loss that `worker.actor.loss_type` names. `plugin` is the user's file, if it names one."""
    if plugin is not None:
        function, name = plugin.load(), f"worker.actor.loss_type ({actor.loss_type})"
        return lambda inputs: checked_loss(function(inputs), name, inputs)
    built_in = {loss.__name__: loss for loss in (default, gspo, gspo_token, cispo, sapo)}
    return partial(built_in[actor.loss_type], actor=actor)


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-20, 20).exp()


def _clip(ratio: Tensor, actor: ActorConfig) -> Tensor:
    return ratio.clamp(1 - actor.clip_ratio_low, 1 + actor.clip_ratio_high)


def _clipped(log_ratio: Tensor, advantages: Tensor, actor: ActorConfig) -> TokenLoss:
    """PPO's pessimistic loss. The dual clip (arXiv 1912.09729) caps a token whose advantage is negative."""
    ratio = _ratio(log_ratio)
    unclipped, clipped = -advantages * ratio, -advantages * _clip(ratio, actor)
    clip_binds, cap_binds = clipped > unclipped, (advantages < 0) & (ratio > actor.clip_ratio_dual)
    loss = torch.where(cap_binds, -advantages * actor.clip_ratio_dual, torch.where(clip_binds, clipped, unclipped))
    return TokenLoss(loss, {"pg_clipfrac_higher": clip_binds.float(), "pg_clipfrac_lower": cap_binds.float()})


def checked_loss(result: Any, name: str, inputs: LossInputs) -> TokenLoss:
    """What a user's loss has returned, once it is checked. `name` is for messages."""
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(metrics, dict):
        raise UserError(f"{name} must return a loss, or a loss and a dict of metrics.")
    for what, value in [("loss", loss), *((f"metric {key!r}", value) for key, value in metrics.items())]:
        if not isinstance(value, Tensor) or value.shape != inputs.log_probs.shape:
            found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
            raise UserError(
                f"{name}: the {what} {found}. Return a tensor with one value per token, "
                f"here {list(inputs.log_probs.shape)}. The trainer does the averaging."
            )
    if inputs.log_probs.requires_grad and not loss.requires_grad:
        raise UserError(f"{name}: the loss has no gradient. Compute it from `log_probs`, without `detach()`.")
    return TokenLoss(loss, {str(key): value.detach().float() for key, value in metrics.items()})


def sampled_kl(form: str, log_probs: Tensor, ref_log_probs: Tensor) -> Tensor:
    """Estimate the KL from the reference at each sampled token: [tokens].

    `kl`, `mse` and `low_var_kl` are k1, k2 and k3 of Schulman's "Approximating KL Divergence". The form `full` needs
    the whole vocabulary, so the model's head computes it.
    """
    gap = log_probs - ref_log_probs
    match form:
        case "kl":
            return gap
        case "abs":
            return gap.abs()
        case "mse":
            return gap.square() / 2
        case "low_var_kl":
            reverse = (-gap).clamp(-20, 20)
            return (reverse.expm1() - reverse).clamp(-10, 10)
    raise ValueError(f"KL form {form!r} cannot be computed from sampled tokens")


class KlController:
    """Holds the KL weight. An adaptive one rises while the KL is above its target, and falls while it is below.

    The rule is from Ziegler et al., arXiv 1909.08593.
    """

    def __init__(self, config: AlgorithmConfig) -> None:
        self.config = config
        self.coef = config.kl_coef
        self.adaptive = config.kl_type == "adaptive"

    def update(self, mean_kl: float, responses: int) -> None:
        if self.adaptive and math.isfinite(mean_kl):
            error = min(max(float(mean_kl) / self.config.kl_target - 1, -0.2), 0.2)
            # Without the floor, a horizon far shorter than a step would turn the penalty into a bonus.
            self.coef *= max(1 + error * responses / self.config.kl_horizon, 0.1)

    def state_dict(self) -> dict[str, float]:
        return {"coef": self.coef} if self.adaptive else {}

    def load_state_dict(self, state: dict[str, float]) -> None:
        if self.adaptive:  # a fixed weight follows the config, also when a resumed run changes it
            self.coef = state.get("coef", self.coef)
