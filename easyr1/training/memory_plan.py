"""A run's memory plan: chosen for the card, tried on every rank, kept for a resume, and cut after an overflow."""

from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from easyr1.cluster.out_of_memory import EngineOutOfMemory, OutOfMemory
from easyr1.cluster.workers import Workers
from easyr1.config.fields import Overrides, overridden
from easyr1.config.schema import Config
from easyr1.data.dataset import TaskSet
from easyr1.memory.activations import Longest
from easyr1.memory.model_size import size_up
from easyr1.memory.plan import INTERVAL, Limits, Planner, describe_plan, has_automatic_keys
from easyr1.memory.survey import Survey, longest_possible
from easyr1.messages import log
from easyr1.models.prompt_format import PromptFormat

_MIN_SPARE_SHARE = 0.06  # of the card, at the trial's peak. A real step's allocations fall less neatly.
_SHRINK = 0.85


class MemoryPlan:
    """The values of the `auto` memory keys. It outlives a restart of the workers, and does nothing on a CPU."""

    def __init__(self, config: Config, prompt_format: PromptFormat, tasks: TaskSet) -> None:
        self.config, self.format, self.tasks = config, prompt_format, tasks
        self.planner: Planner | None = None
        self.limits = Limits(0)
        self.first_choice: Overrides = {}
        self.overrides: Overrides = {}

    @cached_property
    def longest(self) -> Longest:
        if self.config.trains_agent:  # its prompts grow
            return longest_possible(self.config.data, self.format)
        return Survey.of(self.tasks, self.format).longest(self.config.data)

    def settle(self, workers: Workers, recorded: dict[str, Any] | None) -> None:
        """Give the workers a plan that has passed its trial on all of them. `recorded` is a checkpoint's."""
        card_bytes = workers.card_memory() if has_automatic_keys(self.config) else None
        if card_bytes is None:
            return
        if self.planner is None:
            compiled = {"worker.actor.compile_layers": workers.fast_paths().compiled_layers}  # they may have failed
            config = overridden(self.config, compiled)
            self.planner = Planner(config, size_up(config, self.format), self.longest, card_bytes)
            self.limits = self.planner.first_limits
            self.overrides = self.first_choice = self.planner.choose(self.limits)
            # Another card, model or batch gives another first choice, and then the record no longer applies.
            if recorded and (recorded["card_bytes"], recorded["first_choice"]) == (card_bytes, self.first_choice):
                self.limits, self.overrides = Limits(**recorded["limits"]), recorded["overrides"]
        while True:
            workers.adopt_plan(overridden(self.config, self.overrides))
            if self.overrides == self.planner.smallest:  # a real batch may fit where the worst one would not
                break
            if workers.try_worst_packs(self.longest) >= _MIN_SPARE_SHARE or not self._use_less_in_training():
                break
        log.info(describe_plan(self.overrides, card_bytes))

    def shrink(self, error: OutOfMemory) -> bool:
        """Move on to a plan that needs less where this one overflowed. False if there is none."""
        if self.planner is None:
            return False
        if not isinstance(error, EngineOutOfMemory):
            return self._use_less_in_training()
        if self.overrides.get(INTERVAL) != "never" or not self.config.worker.hybrid_engine:
            return False
        self.limits = replace(self.limits, may_skip_offloading=False)
        self.overrides = self.planner.choose(self.limits)
        return True

    def _use_less_in_training(self) -> bool:
        assert self.planner is not None
        failed = self.overrides
        if failed == self.planner.smallest:
            return False
        self.limits = replace(self.limits, training_bytes=_SHRINK * self.planner.training_bytes(failed))
        if self.planner.training_bytes(self.planner.smallest) > self.limits.training_bytes:
            self.overrides = self.planner.smallest
        else:
            self.overrides = self.planner.choose(self.limits)
        return True

    def state_dict(self) -> dict[str, Any]:
        if self.planner is None:
            return {}
        choice = {"card_bytes": self.planner.card_bytes, "first_choice": self.first_choice}
        return choice | {"limits": asdict(self.limits), "overrides": self.overrides}
