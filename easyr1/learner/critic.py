"""The critic: the same learner, with one output in place of the vocabulary."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from easyr1.learner.learner import Learner, UpdateResult
from easyr1.learner.loss import CriticLoss
from easyr1.learner.packing import Pack
from easyr1.learner.ranks import Ranks
from easyr1.learner.spec import LearnerSpec
from easyr1.models.head import value_head
from easyr1.models.prompt_format import PromptFormat
from easyr1.records import MiniBatch, Trunk


class Critic(Learner):
    """A value model. If it is offloaded, it leaves the device after each of its phases, since the actor runs next."""

    def __init__(self, spec: LearnerSpec, prompt_format: PromptFormat, ranks: Ranks, loss: CriticLoss) -> None:
        super().__init__(spec, prompt_format, ranks, loss)
        self.head = value_head
        self.offload()

    def compute_values(self, trunks: list[Trunk]) -> list[np.ndarray]:
        """The value [tokens] of the state before each response token. Returns one entry per branch, in order."""
        values = self._to_host(trunks, self._forward_only(self._packs(trunks, training=False)))
        self.offload()
        return values

    def _name_columns(self, columns: Sequence[Any]) -> Any:
        [values] = columns
        return values

    def update(self, mini_batch: MiniBatch, lr: float, ends_step: bool = True) -> UpdateResult:
        result = super().update(mini_batch, lr, ends_step)
        if ends_step or self.spec.offload_interval == "update":
            self.offload()
        return result

    def rehearse(self, scoring: list[Pack], training: list[Pack]) -> None:
        super().rehearse(scoring, training)
        self.offload()
