"""A rank's part of a checkpoint."""

from concurrent.futures import Future
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from easyr1.checkpoint import tensors
from easyr1.checkpoint.foreign import load_foreign
from easyr1.learner.learner import Learner


class StoredState:
    def __init__(self, learner: Learner, group: dist.ProcessGroup | None) -> None:
        self.learner, self.group = learner, group
        self.with_optimizer = not learner.config.trainer.save_model_only
        self.writing: Future[None] | None = None

    def size(self) -> tuple[int, int]:
        """Bytes of a whole checkpoint, and the model's number of parameters."""
        weights = self.learner.weights
        saved = sum(each.numel() * each.element_size() for each in weights.to_save().values())
        count = sum(each.numel() for each in weights.parameters.values())
        return saved + self.with_optimizer * self.learner.optimizer.state_bytes(), count

    def start_save(self, folder: Path) -> None:
        state = self._model() | (self._optimizer() if self.with_optimizer else {})
        self.writing = tensors.start_save(state, folder, self.group)

    def save_outcome(self) -> bool | BaseException:
        """Whether every rank has finished writing, or the error that one met."""
        assert self.writing is not None
        return self.writing.done() and (self.writing.exception() or True)

    def restore(self, folder: Path, foreign: bool) -> bool:
        """Returns whether the optimizer's state was there too."""
        learner = self.learner
        has_optimizer = False
        if foreign:
            load_foreign(self._model(), folder, learner.config.worker.actor.model)
        else:
            if not learner.config.trainer.val_only:
                learner.optimizer.allocate()
            optimizer = self._optimizer()
            has_optimizer = bool(optimizer) and optimizer.keys() <= tensors.stored_names(folder)
            tensors.load(self._model() | (optimizer if has_optimizer else {}), folder, self.group)
            if learner.config.worker.actor.offload.offload_optimizer:
                learner.optimizer.move(torch.device("cpu"))
        learner.share_frozen_features()
        return has_optimizer

    def _model(self) -> dict[str, Tensor]:
        return {f"model.{name}": each.detach() for name, each in self.learner.weights.to_save().items()}

    def _optimizer(self) -> dict[str, Tensor]:
        states = self.learner.optimizer.state.items()
        return {f"optimizer.{name}.{key}": each for name, state in states for key, each in state.items()}
