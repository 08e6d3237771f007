"""RLSD and SDAR. The teacher is the actor itself: it reads a hint, and scores the tokens that were sampled without."""

from typing import Any

import numpy as np

from easyr1.agents.hints import Hints
from easyr1.algorithms.distillation import reweighted, rlsd_share
from easyr1.models.prompt_format import PromptFormat
from easyr1.records import Branch, Trunk
from easyr1.training.batch import LOG_PROB, Batch, MiniBatch, paired
from easyr1.training.grpo import Grpo
from easyr1.training.stopwatch import Stopwatch


class _Taught(Grpo):
    def __init__(self, *arguments: Any, hints: Hints, prompt_format: PromptFormat) -> None:
        super().__init__(*arguments)
        self.hints, self.format = hints, prompt_format

    def score_with_hints(self, batch: Batch, watch: Stopwatch) -> None:
        with watch("teacher"):
            hints = [self.hints(group.task) for group in batch.groups]
            hinted = [
                self._hinted(t, hint) for hint, own in zip(hints, batch.trunks_by_group, strict=True) for t in own
            ]
            for branch, values in paired(batch.trunks, self.workers.evaluate(hinted, "actor")):
                branch.teacher_log_probs = values[:, LOG_PROB]

    def _hinted(self, trunk: Trunk, hint: str) -> Trunk:
        branches = [
            Branch(each.ids, each.engine_log_probs, prompt=each.prompt and self.format.prefixed(hint, each.prompt))
            for each in trunk.branches
        ]
        return Trunk(self.format.prefixed(hint, trunk.prompt), branches)


class Rlsd(_Taught):
    """Once the teacher's share has fallen to zero, this is GRPO at GRPO's cost."""

    def evaluate(self, batch: Batch, watch: Stopwatch) -> None:
        super().evaluate(batch, watch)
        if rlsd_share(self.algorithm.rlsd, batch.step):
            self.score_old(batch, batch.trunks, watch)
            self.score_with_hints(batch, watch)

    def assign_advantages(self, batch: Batch) -> dict[str, float]:
        share, clip = rlsd_share(self.algorithm.rlsd, batch.step), self.algorithm.rlsd.clip_eps
        metrics = super().assign_advantages(batch) | {"rlsd/lambda": share, "rlsd/clip_eps": clip}
        if share:
            gaps = [np.asarray(each.teacher_log_probs) - np.asarray(each.old_log_probs) for each in batch.branches]
            for branch, gap in zip(batch.branches, gaps, strict=True):
                branch.advantages = reweighted(np.asarray(branch.advantages), gap, share, clip)
            metrics["rlsd/teacher_student_gap_mean"] = float(np.concatenate(gaps).mean())
            metrics["rlsd/teacher_student_gap_std"] = float(np.concatenate(gaps).std())
        return metrics


class Sdar(_Taught):
    def __init__(self, *arguments: Any, **parts: Any) -> None:
        super().__init__(*arguments, **parts)
        self.skips_inert = False  # its term needs no advantage

    def evaluate(self, batch: Batch, watch: Stopwatch) -> None:
        super().evaluate(batch, watch)
        self.score_with_hints(batch, watch)

    def update(self, batch: Batch, mini_batches: list[MiniBatch], watch: Stopwatch) -> dict[str, float]:
        return super().update(batch, mini_batches, watch) | {"sdar/coef": self.algorithm.sdar.sdar_coef}
