"""The actor's loss on one pack."""

from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from easyr1.algorithms.averaging import token_weight
from easyr1.algorithms.distillation import gated_distillation
from easyr1.algorithms.kl import sampled_kl
from easyr1.algorithms.losses import LossInputs, make_loss
from easyr1.algorithms.webrl import regression_loss
from easyr1.config.schema import Config
from easyr1.learner.packing import Pack
from easyr1.models.head import TokenScores
from easyr1.models.transfers import to_device
from easyr1.plugins import Plugin
from easyr1.records import Branch


class Totals(NamedTuple):
    """Of a whole mini-batch, over all ranks, skipped responses included."""

    tokens: int
    responses: int

    @classmethod
    def of(cls, branches: list[Branch]) -> "Totals":
        return cls(sum(len(branch.ids) for branch in branches), len(branches))


def token_weights(config: Config, lengths: np.ndarray, totals: Totals) -> np.ndarray:
    mode, longest = config.worker.actor.loss_avg_mode, config.data.max_response_length
    return np.repeat([np.float32(token_weight(mode, n, *totals, longest)) for n in lengths], lengths)


class Objective:
    def __init__(self, config: Config, loss_plugin: Plugin | None) -> None:
        self.config, self.algorithm = config, config.algorithm
        self.policy_loss = make_loss(config.worker.actor, loss_plugin)
        if self.algorithm.adv_estimator == "webrl":
            self.policy_loss = partial(regression_loss, beta=self.algorithm.webrl.beta)
        self.has_kl_loss = config.uses_kl and self.algorithm.use_kl_loss

    def __call__(self, pack: Pack, output: Tensor, totals: Totals) -> tuple[Tensor, dict[str, Tensor]]:
        """This pack's part of the mini-batch's loss and metrics. Over all packs they add up to means."""
        scores, tensor = TokenScores(*output.unbind(1)), partial(to_device, device=output.device)
        lengths = np.array([len(branch.ids) for branch in pack.branches])
        weights = tensor(token_weights(self.config, lengths, totals))

        if pack.branches[0].old_log_probs is None:  # the weights that sampled are the ones that just ran
            old_log_probs = scores.log_probs.detach()
            gap = old_log_probs - scores.log_kept.detach() - tensor(pack.per_token("engine_log_probs"))
        else:
            old_log_probs, gap = tensor(pack.per_token("old_log_probs")), tensor(pack.per_token("engine_gap"))
        sequences = tensor(np.repeat(np.arange(len(lengths)), lengths))
        advantages = tensor(pack.per_token("advantages"))
        result = self.policy_loss(LossInputs(scores.log_probs, old_log_probs, advantages, sequences, tensor(lengths)))

        per_token = result.loss
        if self.config.corrects_for_engine:
            per_token = per_token * gap.exp().clamp(max=self.algorithm.importance_cap)
        loss = (weights * per_token).sum()
        metrics = {name: values.sum() / totals.tokens for name, values in result.metrics.items()}
        metrics |= {"pg_loss": loss, "ppo_kl": (old_log_probs - scores.log_probs).sum() / totals.tokens}
        if self.has_kl_loss:
            if self.algorithm.kl_penalty == "full":
                kl = scores.full_kl
            else:
                kl = sampled_kl(self.algorithm.kl_penalty, scores.log_probs, tensor(pack.per_token("ref_log_probs")))
            metrics["kl_loss"] = (weights * kl).sum()
            loss = loss + self.algorithm.kl_coef * metrics["kl_loss"]
        if self.algorithm.entropy_coef:
            loss = loss - self.algorithm.entropy_coef * (weights * scores.entropy).sum()
        if (sdar := self.algorithm.sdar).enable:
            term = gated_distillation(scores.log_probs, tensor(pack.per_token("teacher_log_probs")), sdar.gate_beta)
            loss = loss + sdar.sdar_coef * term.loss.sum() / totals.tokens
            metrics |= {name: values.sum() / totals.tokens for name, values in term.metrics.items()}
        return loss, {name: value.detach() for name, value in metrics.items()}
