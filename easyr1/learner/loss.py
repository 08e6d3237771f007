"""What the learner asks of a loss. The losses themselves belong to the methods, which hand them over at start-up."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from easyr1.config.schema import TrainedModelConfig
from easyr1.models.device_ops import to_device
from easyr1.records import Branch, MiniBatch, TokenScores, Trunk

Outputs = TypeVar("Outputs")
LossAndMetrics = tuple[Tensor, dict[str, Tensor]]  # all scalars


def token_weight(mode: str, length: int, total_tokens: int, total_responses: int, max_response_length: int) -> float:
    """The weight of each token of a response in the mean loss. The totals are those of the whole mini-batch.

    With the mean as a weight per token, no split into micro-batches or ranks can change it.
    """
    divisors = {
        "token": total_tokens,
        "seq": total_responses * length,
        "constant": total_responses * max_response_length,
    }
    return 1 / max(divisors[mode], 1)


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """The responses of one forward pass, as a loss reads them: end to end, without padding."""

    branches: list[Branch]
    mini_batch: MiniBatch  # which this is a part of. Its totals are the divisors of every mean.
    device: torch.device

    @cached_property
    def lengths(self) -> np.ndarray:
        """int64 [responses]."""
        return np.array([len(branch.ids) for branch in self.branches])

    def tensor(self, array: np.ndarray) -> Tensor:
        """Copy an array to the device, without waiting for it."""
        return to_device(array, self.device)

    def per_token(self, field: Callable[[Branch], np.ndarray | None]) -> Tensor:
        """One field of the branches as [tokens], as in `per_token(lambda branch: branch.advantages)`."""
        arrays = []
        for branch in self.branches:
            array = field(branch)
            assert array is not None, "the loss reads a field that its method did not fill in"
            arrays.append(array)
        return self.tensor(np.concatenate(arrays))

    def loss_weights(self, model: TrainedModelConfig, max_response_length: int) -> Tensor:
        """Each token's weight [tokens] in the mini-batch's mean, under the model's `loss_avg_mode`."""
        totals = self.mini_batch.total_tokens, self.mini_batch.total_responses
        weights = [token_weight(model.loss_avg_mode, length, *totals, max_response_length) for length in self.lengths]
        return self.tensor(np.repeat(np.array(weights, np.float32), self.lengths))

    def token_means(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """This micro-batch's part of each [tokens] metric's mean over the mini-batch."""
        return {name: values.sum() / self.mini_batch.total_tokens for name, values in metrics.items()}


class Loss(ABC, Generic[Outputs]):
    """A model's loss. It is created on the driver, and pickled for every worker."""

    differentiates_entropy = False  # without this, `TokenScores.entropy` has no gradient
    scores_raw_logits = False  # without this, log-probs are as sampled: at the temperature, and without banned ids
    uses_full_kl = False  # without this, the reference does not run in the update, and `TokenScores.full_kl` is zero

    def set_up(self) -> None:
        """Called once on each worker. Load here what cannot be pickled, such as a user's script."""

    def begin_update(
        self, mini_batch: MiniBatch, score: Callable[[list[Trunk]], list[TokenScores[np.ndarray]]]
    ) -> list[Trunk] | None:
        """Called before a mini-batch's packs. It may `score` trunks, and return some to run after the mini-batch's own.

        Those are collectives, so all ranks must do alike, even if theirs is an empty list.
        """
        return None

    @abstractmethod
    def __call__(self, outputs: Outputs, micro_batch: MicroBatch) -> LossAndMetrics:
        """This micro-batch's part of the mini-batch's loss and metrics.

        The learner adds the parts up over micro-batches and ranks, so divide by the mini-batch's totals, and never by
        this micro-batch's own size. A metric is logged as `actor/<name>` or `critic/<name>`, unless its name has a `/`.
        """


ActorLoss = Loss[TokenScores[Tensor]]
CriticLoss = Loss[Tensor]  # its outputs are the values [tokens]


@dataclass(frozen=True)
class Losses:
    """The loss of each model that a method trains."""

    actor: ActorLoss
    critic: CriticLoss | None = None
