"""SDAR (arXiv 2605.15155): GRPO, plus a gated term that distils a hinted teacher into the student."""

import torch
from torch import Tensor

from easyr1.algorithms.losses import TokenLoss
from easyr1.config.schema import Config
from easyr1.learner.loss import LossAndMetrics, Losses, MicroBatch
from easyr1.methods.batch import Batch
from easyr1.methods.distill.teacher import HintedTeacher
from easyr1.methods.shared.policy_gradient import CriticFreeMethod
from easyr1.methods.shared.policy_loss import PolicyLoss
from easyr1.models.prompt_format import PromptFormat
from easyr1.records import Metrics, TokenScores


def gated_distillation(log_probs: Tensor, teacher_log_probs: Tensor, gate_beta: float) -> TokenLoss:
    """A loss that raises each sampled token, by as much as the teacher approves of it. All are [tokens]."""
    gap = teacher_log_probs - log_probs
    gate = torch.sigmoid(gate_beta * gap.detach())
    loss = gate * gap
    metrics = {"loss": loss, "gate_mean": gate, "gate_active_ratio": (gate > 0.5).float(), "teacher_gap_mean": gap}
    return TokenLoss(loss, {f"sdar/{name}": values.detach() for name, values in metrics.items()})


class SdarLoss(PolicyLoss):
    """The policy loss, plus `sdar_coef` times the mean of the distillation term over tokens."""

    def __call__(self, outputs: TokenScores[Tensor], micro_batch: MicroBatch) -> LossAndMetrics:
        loss, metrics = super().__call__(outputs, micro_batch)
        settings = self.algorithm.sdar
        teacher_log_probs = micro_batch.per_token(lambda branch: branch.teacher_log_probs)
        term = gated_distillation(outputs.log_probs, teacher_log_probs, settings.gate_beta)
        loss = loss + settings.sdar_coef * term.loss.sum() / micro_batch.mini_batch.total_tokens
        return loss, metrics | micro_batch.token_means(term.metrics)


class Sdar(CriticFreeMethod):
    def __init__(self, config: Config, prompt_format: PromptFormat) -> None:
        super().__init__(config, prompt_format)
        self.losses = Losses(actor=SdarLoss(config))
        self.teacher = HintedTeacher(config.algorithm.sdar, "algorithm.sdar", prompt_format)

    def prepare(self, batch: Batch) -> Metrics:
        self.stages.compute_kl_inputs(batch)
        with self.watch("teacher"):
            self.teacher.compute_log_probs(self.workers, batch)
        metrics = self.stages.assign_advantages(batch, self.estimator)
        # The teacher's term needs no advantage.
        batch.actor_mini_batches = self.stages.plan_mini_batches(batch, skip_zero_advantage=False)
        return metrics

    def update(self, batch: Batch) -> Metrics:
        return self.stages.update_actor(batch) | {"sdar/coef": self.config.algorithm.sdar.sdar_coef}
