"""Asynchronous rollout: a thread generates ahead of training, on engines with devices of their own."""

import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from easyr1.checkpoint.state import SamplerState
from easyr1.cluster.separate import SeparateWorkers
from easyr1.messages import log
from easyr1.records import Group
from easyr1.tracking.stopwatch import Stopwatch
from easyr1.training.rollout.sampler import GroupSource, Sampler

MAX_RESTARTS_IN_A_ROW = 3
_IDLE_SECONDS = 0.2  # between looks at Ctrl-C

T = TypeVar("T")


class _Delivery(NamedTuple):
    """A finished batch on its way from the thread to the loop."""

    groups: list[Group]
    metrics: dict[str, float]
    state: SamplerState  # the sampler's, after this batch


class AsyncRollout(GroupSource):
    """A `GroupSource` that runs a `Sampler` in a thread, which the `synchronizer` keys call the explorer.

    Batches are numbered by the step that trains on them, and weights by the steps that they have had.

    Batch j may begin only while j - 1 - (the engines' step) is within the staleness bound, which also bounds the queue.
    The styles differ only in when the engines get new weights. That happens between batches, and between steps.
    """

    def __init__(self, sampler: Sampler, workers: SeparateWorkers, total_steps: int) -> None:
        self.sampler, self.workers, self.total_steps = sampler, workers, total_steps
        self.settings, self.interrupts = sampler.config.synchronizer, sampler.rollouts.interrupts
        self._consumed_state = self._made_state = sampler.state_dict()
        self._step_of_version: dict[int, int] = {}
        self._trained = 0  # the last finished step
        self._restarts = 0
        self._thread = threading.Thread(target=self._explore, name="easyr1-explorer", daemon=True)
        self._since, self._busy_seconds = time.perf_counter(), 0.0
        # The rest is shared with the thread.
        self._change = threading.Condition()
        self._queue: deque[_Delivery] = deque()
        self._engine_step: int | None = None  # of the engines' weights. None: they have none yet.
        self._made = self._made_at_sync = 0  # the last batch generated: so far, and at the latest sync
        self._began: float | None = None  # when the batch under way began. None: the thread is idle.
        self._held = False  # the trainer wants to sync, so no further batch may begin
        self._closed = False
        self._failure: BaseException | None = None

    @contextmanager
    def running(self, step: int) -> Iterator[None]:
        self._trained = self._made = self._made_at_sync = step
        self._thread.start()
        try:
            yield
        finally:
            with self._change:
                self._closed = True
                self._change.notify_all()
            with self.interrupts.abandoning():
                self._thread.join(self.sampler.config.trainer.collective_timeout)

    def collect(self, step: int, watch: Stopwatch) -> tuple[list[Group], dict[str, float]]:
        self._trained = step - 1
        with self._change:
            while (sync := self._wants_sync()) or not self._queue or self._failure:
                self.interrupts.check()
                self._held = sync and self.settings.sync_style == "dynamic_by_trainer"
                if self._failure:
                    self._recover(self._failure)
                elif sync and self._began is None and not self._may_begin():
                    with watch("sync"):
                        self._attempt(self._sync)
                else:
                    with watch("wait"):
                        self._change.wait(_IDLE_SECONDS)
            delivery = self._queue.popleft()
        self._consumed_state = delivery.state
        self._trained = step  # by the time that anyone asks again
        return delivery.groups, delivery.metrics | self._staleness(delivery.groups, step) | self._idle_shares(watch)

    def on_current_weights(self, work: Callable[[], T]) -> T:
        """Wait until the engines have made all the batches that their weights are meant for, sync, and run `work`."""
        with self._change:
            while True:
                self.interrupts.check()
                if self._failure:
                    self._recover(self._failure)
                elif self._began is not None or self._may_begin():
                    self._change.wait(_IDLE_SECONDS)
                elif results := self._attempt(self._sync, work):
                    return results[-1]

    def _wants_sync(self) -> bool:
        """Whether the sync style calls for new weights now."""
        interval, style, have = self.settings.sync_interval, self.settings.sync_style, self._engine_step
        if have is None or self._made == self.total_steps:
            return self._made < self.total_steps
        if style == "dynamic_by_explorer":
            return self._explorer_asks() and (self._trained > have or self._made < self._last_allowed())
        return self._trained // interval > have // interval if style == "fixed" else self._trained - have >= interval

    def _explorer_asks(self) -> bool:
        due = self._made - self._made_at_sync >= self.settings.sync_interval or self._made >= self._last_allowed()
        return self.settings.sync_style == "dynamic_by_explorer" and due

    def _last_allowed(self) -> int:
        """The last batch that the engines' present weights may generate."""
        if (have := self._engine_step) is None:
            return 0
        if self.settings.sync_style == "fixed":  # a validation or a resume brings weights between the regular syncs
            have -= have % self.settings.sync_interval
        return min(self.total_steps, have + 1 + self.settings.max_staleness)

    def _may_begin(self) -> bool:
        return self._made < self._last_allowed() and not (self._held or self._failure or self._explorer_asks())

    def _sync(self) -> None:
        if self._engine_step != self._trained:  # else the answer is that there is nothing new
            self.workers.update_weights()
            self._engine_step = self._trained
            self._step_of_version[self.workers.version] = self._trained
        self._made_at_sync, self._held = self._made, False
        self._change.notify_all()

    def _attempt(self, *actions: Callable[[], Any]) -> list[Any]:
        """Run the actions, and return their results, or an empty list if the engines were lost."""
        try:
            return [action() for action in actions]
        except Exception as error:
            if not self.workers.engines_were_lost(error):
                raise
            self._failure = error
            return []

    def _recover(self, error: BaseException) -> None:
        """Restart lost engines, and go back to the last whole batch. Any other error is raised."""
        self._restarts += 1
        if not self.workers.engines_were_lost(error) or self._restarts > MAX_RESTARTS_IN_A_ROW:
            raise error
        log.warning(f"{error}\nRestarting the engines. Their tasks are drawn again.")
        self.sampler.load_state_dict(self._made_state)
        self._failure = self._engine_step = None
        self._attempt(self.workers.restart_engines)

    def _explore(self) -> None:
        """The thread: generate each batch as soon as it may begin."""
        while True:
            with self._change:
                self._change.wait_for(lambda: self._closed or self._may_begin())
                if self._closed:
                    return
                step, began = self._made + 1, time.perf_counter()
                self._began = began
            watch, delivery, failure = Stopwatch(lambda _: None), None, None
            try:
                groups, metrics = self.sampler.collect(step, watch)
                delivery = _Delivery(groups, metrics | watch.take(), copy.deepcopy(self.sampler.state_dict()))
            except BaseException as error:
                failure = error
            with self._change:
                if delivery:
                    self._queue.append(delivery)
                    self._made, self._made_state, self._restarts = step, delivery.state, 0
                self._busy_seconds += time.perf_counter() - max(began, self._since)
                self._began, self._failure = None, failure
                self._change.notify_all()

    def _staleness(self, groups: list[Group], step: int) -> dict[str, float]:
        versions = [turn.policy_version for group in groups for episode in group.episodes for turn in episode.turns]
        ages = [max(0, step - 1 - self._step_of_version[version]) for version in versions]
        return {"rollout/staleness_mean": float(np.mean(ages)), "rollout/staleness_max": max(ages)}

    def _idle_shares(self, watch: Stopwatch) -> dict[str, float]:
        """The share of the time since the previous batch that each side spent waiting."""
        with self._change:
            now = time.perf_counter()
            busy = self._busy_seconds + (0 if self._began is None else now - max(self._began, self._since))
            seconds, self._since, self._busy_seconds = now - self._since, now, 0.0
        waited = watch.seconds.get("wait", 0.0)
        return {"perf/engine_idle_share": 1 - busy / seconds, "perf/trainer_idle_share": min(1.0, waited / seconds)}

    def state_dict(self) -> SamplerState:
        """The sampler's state at the last batch that was trained on. A resume draws the later ones again."""
        return self._consumed_state

    def load_state_dict(self, state: SamplerState) -> None:
        self.sampler.load_state_dict(state)
        self._consumed_state = self._made_state = state
