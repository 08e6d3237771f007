"""RLSD (arXiv 2604.03128): GRPO, with each token's advantage reweighted by a hinted teacher's opinion of it."""

import numpy as np

from easyr1.config.schema import Config, RlsdConfig
from easyr1.learner.loss import Losses
from easyr1.methods.batch import Batch
from easyr1.methods.distill.teacher import HintedTeacher
from easyr1.methods.shared.policy_gradient import CriticFreeMethod
from easyr1.methods.shared.policy_loss import PolicyLoss
from easyr1.models.prompt_format import PromptFormat
from easyr1.records import Metrics


def teacher_share(config: RlsdConfig, step: int) -> float:
    """The paper's lambda: the share of the advantage that is reweighted. It falls linearly, and steps count from 1."""
    remaining = max(0.0, 1 - step / config.warmdown_steps) if config.warmdown_steps else 1.0
    return config.rlsd_lambda * remaining


def reweighted(advantages: np.ndarray, teacher_gap: np.ndarray, share: float, clip: float) -> np.ndarray:
    """More credit for tokens that the teacher favours, and more blame for the others. The sign stays. All [tokens]."""
    weights = np.exp((np.sign(advantages) * teacher_gap).clip(max=1)).clip(1 - clip, 1 + clip)
    return (advantages * (1 - share + share * weights)).astype(np.float32)


class Rlsd(CriticFreeMethod):
    """Once the teacher's share has fallen to zero, this is GRPO at GRPO's cost."""

    def __init__(self, config: Config, prompt_format: PromptFormat) -> None:
        super().__init__(config, prompt_format)
        self.settings, self.policy_loss = config.algorithm.rlsd, PolicyLoss(config)
        self.losses = Losses(actor=self.policy_loss)
        self.teacher = HintedTeacher(self.settings, "algorithm.rlsd", prompt_format)

    def prepare(self, batch: Batch) -> Metrics:
        share = teacher_share(self.settings, batch.step)
        self.stages.compute_kl_inputs(batch)
        metrics = self.stages.assign_advantages(batch, self.estimator)
        if share:
            metrics |= self._reweight_advantages(batch, share)
        batch.actor_mini_batches = self.stages.plan_mini_batches(batch, self.policy_loss.vanishes_without_advantage)
        return metrics | {"rlsd/lambda": share, "rlsd/clip_eps": self.settings.clip_eps}

    def _reweight_advantages(self, batch: Batch, share: float) -> Metrics:
        self.stages.compute_old_log_probs(batch, batch.trunks)  # the student's
        with self.watch("teacher"):
            self.teacher.compute_log_probs(self.workers, batch)
        gaps = [np.asarray(branch.teacher_log_probs) - np.asarray(branch.old_log_probs) for branch in batch.branches]
        for branch, gap in zip(batch.branches, gaps, strict=True):
            branch.advantages = reweighted(np.asarray(branch.advantages), gap, share, self.settings.clip_eps)
        pooled = np.concatenate(gaps)
        return {
            "rlsd/teacher_student_gap_mean": float(pooled.mean()),
            "rlsd/teacher_student_gap_std": float(pooled.std()),
        }
