"""The actor's loss on one pack."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from easyr1.algorithms.averaging import token_weight
from easyr1.algorithms.kl import sampled_kl
from easyr1.algorithms.losses import LossInputs, make_loss
from easyr1.config.schema import Config
from easyr1.learner.packing import Pack
from easyr1.models.head import TokenScores
from easyr1.plugins import Plugin


class Totals(NamedTuple):
    """Of a whole mini-batch, over all ranks, skipped responses included."""

    tokens: int
    responses: int


class Objective:
    def __init__(self, config: Config, loss_plugin: Plugin | None) -> None:
        self.config, self.algorithm = config, config.algorithm
        self.policy_loss = make_loss(config.worker.actor, loss_plugin)
        self.has_kl_loss = config.uses_kl and self.algorithm.use_kl_loss

    def __call__(self, pack: Pack, scores: TokenScores, totals: Totals) -> tuple[Tensor, dict[str, Tensor]]:
        """This pack's part of the mini-batch's loss and metrics. Over all packs they add up to means."""

        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(values).to(scores.log_probs.device, non_blocking=True)

        lengths = np.array([len(branch.ids) for branch in pack.branches])
        mode, longest = self.config.worker.actor.loss_avg_mode, self.config.data.max_response_length
        weights = tensor(np.repeat([np.float32(token_weight(mode, n, *totals, longest)) for n in lengths], lengths))

        if pack.branches[0].old_log_probs is None:  # the weights that sampled are the ones that just ran
            old_log_probs = scores.log_probs.detach()
            gap = old_log_probs - scores.log_kept.detach() - tensor(pack.per_token("engine_log_probs"))
        else:
            old_log_probs, gap = tensor(pack.per_token("old_log_probs")), tensor(pack.per_token("engine_gap"))
        sequences = tensor(np.repeat(np.arange(len(lengths)), lengths))
        advantages = tensor(pack.per_token("advantages"))
        result = self.policy_loss(LossInputs(scores.log_probs, old_log_probs, advantages, sequences, tensor(lengths)))

        per_token = result.loss
        if self.algorithm.importance_correction:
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
        return loss, {name: value.detach() for name, value in metrics.items()}
