"""What the training loop asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from easyr1.api.hosted import HostedPlugin
from easyr1.checkpoint.state import MethodState, new_method_state
from easyr1.cluster.workers import Workers
from easyr1.config.schema import Config
from easyr1.learner.loss import Losses
from easyr1.methods.batch import Batch
from easyr1.models.prompt_format import PromptFormat
from easyr1.records import Group, Metrics, Prompt, Task
from easyr1.tracking.stopwatch import Stopwatch

FileWriter = Callable[[Path], None]  # adds files to a checkpoint's folder, from another thread


class Curriculum(Protocol):
    """A method's own source of tasks. A step draws them first, and fills up from the training data."""

    failures: list[dict[str, Any]]  # the rows that it makes new tasks from. A checkpoint stores them.

    def new_tasks(
        self, step: int, first_prompts: Callable[[list[Task]], list[Prompt | None]]
    ) -> tuple[list[Task], Metrics]:
        """The step's tasks. `first_prompts` gives what the policy would see first in each, without generating."""

    def observe(self, groups: list[Group]) -> None:
        """Take note of the groups that the step will train on."""


class Method(ABC):
    """A way to turn a step's scored groups into optimizer steps. It runs on the driver, and its losses on the workers.

    A run calls `__init__` once, `start` whenever it has new workers, and then `prepare` and `update` in every step.
    """

    losses: Losses  # set by `__init__`. It has a critic's loss if `config.needs.critic`.
    curriculum: Curriculum | None = None  # set by `start`, if at all
    plugin: HostedPlugin | None = None  # the same. The source of groups calls its `row_weight` and `rollout`.

    @abstractmethod
    def __init__(self, config: Config, prompt_format: PromptFormat) -> None:
        """Read and check the user's files. No weights have been loaded yet, and `easyr1 check` goes no further."""

    @abstractmethod
    def start(self, workers: Workers, total_steps: int, watch: Stopwatch) -> None:
        """Begin afresh on these workers, forgetting any earlier steps. A resumed run calls `load_state_dict` next."""

    @abstractmethod
    def prepare(self, batch: Batch) -> Metrics:
        """Fill in what the losses will read from the batch's branches, such as log-probs and advantages.

        It must change no weights, since a run that is stopped before `update` saves them as the previous step's.
        """

    @abstractmethod
    def update(self, batch: Batch) -> Metrics:
        """Take the step's optimizer steps.

        If the responses were sampled, some must then have old log-probs, for the gap guard. `Updater.run` records them.
        """

    def held_out(self, groups: list[Group]) -> dict[str, np.ndarray]:
        """Per-token values [tokens] of some validation groups, by name. Their means are logged as `val/<name>`."""
        return {}

    def state_dict(self) -> MethodState:
        """What a checkpoint must hold for this method, beside the models."""
        return new_method_state()

    def load_state_dict(self, state: MethodState) -> None:  # noqa: B027
        """The state may be another method's, since a resumed run can change its method."""

    def file_writers(self) -> list[FileWriter]:
        """Functions that write any state that is too large for JSON, as it is now, whenever they are called."""
        return []

    def read_files(self, checkpoint: Path) -> dict[str, bool]:
        """Read what `file_writers` wrote. Returns whether the checkpoint had each thing, by its name in messages."""
        return {}
