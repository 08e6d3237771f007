"""The teacher of on-policy distillation: a learner that only scores, with weights of its own."""

from typing import Any

import numpy as np

from easyr1.learner.learner import Learner
from easyr1.learner.loss import Loss
from easyr1.learner.packing import Pack
from easyr1.learner.ranks import Ranks
from easyr1.learner.spec import LearnerSpec
from easyr1.models.prompt_format import PromptFormat
from easyr1.records import TokenScores, Trunk


class Teacher(Learner):
    """A model that is never updated. If it is offloaded, it leaves the device after each pass."""

    def __init__(self, spec: LearnerSpec, prompt_format: PromptFormat, ranks: Ranks, loss: Loss[Any]) -> None:
        """`loss` is the actor's, so that both score the same distribution."""
        super().__init__(spec, prompt_format, ranks, loss)
        self.offload()

    def score(self, trunks: list[Trunk]) -> list[TokenScores[np.ndarray]]:
        scores = self.compute_log_probs(trunks)
        self.offload()
        return scores

    def rehearse(self, scoring: list[Pack], training: list[Pack]) -> None:
        self._forward_only(scoring)
        self.offload()
