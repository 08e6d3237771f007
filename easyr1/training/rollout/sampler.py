"""Drawing a step's rows: which draws to start, which to keep, and which to abort."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypeVar

import numpy as np

from easyr1.algorithms.advantages import needs_greedy_response, tied
from easyr1.api.hosted import HostedPlugin
from easyr1.checkpoint.state import (
    SamplerState,
    new_sampler_state,
)
from easyr1.data.dataset import TaskSet
from easyr1.data.order import RowOrder
from easyr1.methods.protocol import Curriculum, FileWriter
from easyr1.records import Group, Metrics, Prompt, Task
from easyr1.seeds import derive_seed
from easyr1.tracking.metrics import episode_metrics, failures_in, mixture_metrics, reward_metrics
from easyr1.tracking.stopwatch import Stopwatch
from easyr1.training.rollout.generate import Draw, GroupSpec, training_sampling
from easyr1.training.rollout.keep import AcceptedDraws, KeepRate, TiedPrompts, WeightedRows
from easyr1.training.rollout.runner import RolloutRunner, RolloutStream
from easyr1.training.rollout.score import SetFailures

T = TypeVar("T")
# Chances that some draws will fill the batch.
POSSIBLY = 0.05  # from here on it is worth stopping to hear their scores
PROBABLY = 0.5  # this many are started even if they must wait in a queue
DOUBTFULLY = 0.9  # below this more are started, since doing so at every small change would cost a prefill each time
ALMOST_SURELY = 0.99  # and then up to this
_LOOKAHEAD_PER_ENGINE = 32  # draws added at once, before the engines are asked again whether they have room


class GroupSource(ABC):
    """What the training loop gets its groups from.

    `Sampler` generates them when asked, `AsyncRollout` generates them ahead, and `DemonstrationSource` reads them.
    """

    @abstractmethod
    def collect(self, step: int, watch: Stopwatch) -> tuple[list[Group], Metrics]:
        """The scored groups that this step trains on."""

    def running(self, step: int) -> AbstractContextManager[None]:
        """A context around all other calls. `step` is the last one that is done."""
        return nullcontext()

    def on_current_weights(self, work: Callable[[], T]) -> T:
        """Run other rollouts, such as a validation's, while the engines hold the actor's present weights."""
        return work()

    @abstractmethod
    def state_dict(self) -> SamplerState: ...

    @abstractmethod
    def load_state_dict(self, state: SamplerState) -> None: ...

    def file_writers(self) -> list[FileWriter]:
        """Functions that write any state that is too large for JSON, as it is now, whenever they are called."""
        return []

    def read_files(self, checkpoint: Path) -> None:  # noqa: B027
        """Read what `file_writers` wrote. It follows `load_state_dict`."""


class Sampler(GroupSource):
    """The `GroupSource` that generates on demand.

    Tasks are drawn from an endless run of epochs, and the batch is the first groups that are kept, in the order drawn.
    With online filtering nobody knows how many draws that takes, so enough generate at once to make it almost sure,
    and the step waits for one long response instead of one per refill. For a batch of 3:

        draw      0     1    2     3     4    5     6     7
        result    kept  low  kept  high  low  kept  ...   ...     6 and 7 are aborted, and begin the next step

    So what is trained on depends neither on how far the sampler looks ahead nor on which responses finish first.
    """

    def __init__(
        self, tasks: TaskSet, rollouts: RolloutRunner, total_steps: int, plugin: HostedPlugin | None = None
    ) -> None:
        self.config = config = rollouts.config
        self.tasks, self.rollouts, self.total_steps = tasks, rollouts, total_steps
        self.spec = GroupSpec(
            config.worker.rollout.n, training_sampling(config), needs_greedy_response(config.algorithm)
        )
        self.order = RowOrder(config, tasks)
        self.position = 0  # the number of the next new draw
        self.carried: list[Draw] = []  # earlier draws that are still owed a step. Only partial rollouts leave any.
        self.keep_rate = KeepRate()
        self.size_of_group = (
            AcceptedDraws(config).wanted / config.data.rollout_batch_size
        )  # in the batch's unit, on average
        self.failures_by_set = SetFailures(tasks, config.worker.reward.max_failure_share)
        skip_tied = config.algorithm.skip_tied
        self.tied_prompts = TiedPrompts(skip_tied, len(tasks), config.data.seed) if skip_tied.enable else None
        # Each draw under way holds its pixels, so there are no more than this unless the engines have room for them.
        self.max_queued = max(2 * config.data.rollout_batch_size, 64)
        self._has_prefetched = False
        self.plugin = plugin
        self.weighted_rows = WeightedRows(plugin, len(tasks)) if plugin and "row_weight" in plugin.hooks else None
        self._step = 1

    def collect(self, step: int, watch: Stopwatch) -> tuple[list[Group], Metrics]:
        config, accepted, first_position = self.config, AcceptedDraws(self.config), self.position
        self._step = step
        if not self._has_prefetched:
            self.prefetch()
        open_ended = bool(
            config.algorithm.online_filtering or config.data.train_batch_size or config.data.mini_rollout_batch_size
        )
        plugin, groups = self.plugin, config.data.rollout_batch_size
        generates = plugin if plugin and "rollout" in plugin.hooks else None
        with (
            plugin.state_fixed("`rollout` or `row_weight`")
            if plugin and (generates or self.weighted_rows)
            else nullcontext(),
            self.rollouts.stream(self.spec, step, watch, groups, open_ended, generates) as stream,
        ):
            metrics = self._fill(stream, accepted, step) | stream.metrics()

        self.size_of_group = accepted.size / len(accepted.kept)
        self.failures_by_set.observe(accepted.scored, self.spec.n)
        self.failures_by_set.check()
        self.rollouts.lowest_scores.observe(accepted.scored)
        metrics |= reward_metrics(accepted.scored, self.spec.n, self.rollouts.lowest_scores)
        metrics |= mixture_metrics(accepted.scored, self.spec.n, self.rollouts.lowest_scores)
        metrics["rollout/failed_rows"] = accepted.counts["unreadable"]
        metrics["rollout/failed_rewards"] = sum(failures_in(group, self.spec.n) for group in accepted.scored)
        if config.worker.agent.enabled:
            metrics |= episode_metrics(accepted.kept)
        if config.algorithm.online_filtering:
            metrics["rollout/filter_keep_rate"] = len(accepted.kept) / accepted.counts.total()
            self.keep_rate = self.keep_rate.after_step(len(accepted.kept), accepted.counts.total())
        if self.tied_prompts or self.weighted_rows:
            passed = range(first_position, self.position)
            metrics["rollout/skipped_prompts"] = sum(self._is_skipped(number) for number in passed)
        if self.tied_prompts:
            self._record_ties(self.tied_prompts, accepted)
        if step < self.total_steps:
            self.prefetch()
        return accepted.kept, metrics

    def _fill(self, stream: RolloutStream, accepted: AcceptedDraws, step: int) -> Metrics:
        """Generate until the batch is full, and abort the rest."""
        upcoming, filters = self._upcoming(), self.config.algorithm.online_filtering
        window: list[Draw] = []  # started and not yet accepted, in the order drawn
        started = aborted_tokens = 0
        looking_ahead = False
        while accepted.missing > 0:
            # Start the draws that will probably be needed, and where the engines have room, those that may be.
            shortfall = self._shortfall(window, accepted, PROBABLY)
            looking_ahead = self._shortfall(window, accepted, ALMOST_SURELY if looking_ahead else DOUBTFULLY) > 0
            if looking_ahead and shortfall <= 0 and stream.has_room:
                at_once = _LOOKAHEAD_PER_ENGINE * stream.generation.engines.count
                shortfall = min(self._shortfall(window, accepted, ALMOST_SURELY), at_once)
            draws = list(itertools.islice(upcoming, self._may_start(shortfall, started, stream)))
            if not draws and not window:
                raise accepted.not_full_error()
            if draws:
                stream.submit(draws)
                window += draws
                started += len(draws)
                continue  # a row that could not be loaded is replaced at once

            # Generate until there is something new to decide on.
            had_room = stream.has_room
            while stream.busy and not stream.advance():
                if stream.has_room and (not had_room or (filters and stream.take_old_scores())):
                    break
            if filters and stream.has_room:
                stream.take_old_scores()
            generated = list(itertools.takewhile(lambda draw: draw.is_generated, window))
            if not stream.busy or self._shortfall(generated, accepted, POSSIBLY) <= 0:
                stream.wait_for_scores(generated)

            # Accept in the order drawn, and abort whatever lies beyond enough kept groups.
            while window and window[0].is_scored and accepted.missing > 0:
                self._accept(window.pop(0), accepted, step)
            needed = _possibly_needed(window, accepted)
            stream.abort(window[needed:])
            aborted_tokens += sum(draw.new_tokens for draw in window[needed:])
            del window[needed:]
        self.carried = [self._draw(draw.number) for draw in self.carried if draw.number not in accepted.verdicts]
        return {"perf/aborted_tokens": aborted_tokens}

    def _shortfall(self, draws: list[Draw], accepted: AcceptedDraws, confidence: float) -> int:
        """How many more draws than these it takes to fill the batch with that probability. It may be negative."""
        sizes = [accepted.size_of(draw) for draw in draws if draw.is_scored]
        kept = len(accepted.kept) + sum(map(bool, sizes))
        size_of_group = (accepted.size + sum(sizes)) / kept if kept else self.size_of_group
        groups = math.ceil((accepted.missing - sum(sizes)) / size_of_group)
        unscored = len(draws) - len(sizes)
        if not self.config.algorithm.online_filtering:
            return groups - unscored
        rate = self.keep_rate.with_counts(kept, accepted.counts.total() + len(sizes))
        return rate.draws_needed(groups, confidence) - unscored

    def _may_start(self, wanted: int, started: int, stream: RolloutStream) -> int:
        """How many of the wanted draws the config's limits allow now. `started` counts the step's so far."""
        data, tries = self.config.data, self.config.trainer.max_try_make_batch
        wanted = min(wanted, self.max_queued - (0 if stream.has_room else len(stream.generating)))
        if tries > 0:
            wanted = min(wanted, tries * data.rollout_batch_size - started)
        if data.mini_rollout_batch_size:
            wanted = min(wanted, data.mini_rollout_batch_size - len(stream.generating))
        return max(wanted, 0)

    def _accept(self, draw: Draw, accepted: AcceptedDraws, step: int) -> None:
        self.position = max(self.position, draw.number + 1)
        if accepted.accept(draw) != "kept" and draw.group is not None:
            self.rollouts.dump(step, "filtered", [draw.group])

    def prefetch(self) -> None:
        """Have the next step's prompts decoded in the background, while this one trains."""
        count = min(self._prefetch_count(), 2 * self.max_queued)
        draws = itertools.islice(self._upcoming(), min(count, self.config.data.mini_rollout_batch_size or count))
        self.rollouts.workers.decoders.prefetch([draw.task for draw in draws if draw.prompt is None])
        self._has_prefetched = True

    def _prefetch_count(self) -> int:
        accepted = AcceptedDraws(self.config)
        return min(self._shortfall([], accepted, ALMOST_SURELY), 2 * self._shortfall([], accepted, PROBABLY))

    def _upcoming(self) -> Iterator[Draw]:
        """The carried draws, and then new ones without end."""
        numbers = (number for number in itertools.count(self.position) if not self._is_skipped(number))
        return itertools.chain(self.carried, map(self._draw, numbers))

    def _draw(self, number: int) -> Draw:
        task = self.task(number)
        return Draw(number, task, derive_seed(self.config.worker.rollout.seed, number, task.id))

    def task(self, number: int) -> Task:
        """The task of a draw."""
        return self.tasks[self.order.index(number)]

    def _is_skipped(self, number: int) -> bool:
        if self.tied_prompts and self.tied_prompts.skips(self.order.index(number), number):
            return True
        return self.weighted_rows is not None and self.weighted_rows.skips(self.task(number), number, self._step)

    def _record_ties(self, tied_prompts: TiedPrompts, accepted: AcceptedDraws) -> None:
        """Note which rows taught nothing. It waits for the end of the step, so that looking ahead changes no skip."""
        numbers = [number for number, verdict in accepted.verdicts.items() if verdict != "unreadable"]
        for number, group in zip(numbers, accepted.scored, strict=True):
            rewards = np.array([episode.reward for episode in group.episodes])
            if len(rewards) > 1:  # else the reward failed, which says nothing about the prompt
                tied_prompts.record(self.order.index(number), accepted.verdicts[number] != "kept" or tied(rewards))

    def state_dict(self) -> SamplerState:
        return new_sampler_state() | {
            "position": self.position,
            "mixture": self.order.stored_periods(),
            "keep_rate": self.keep_rate.mean,
            "keep_rate_draws": self.keep_rate.draws,
            "size_of_group": self.size_of_group,
            "tie_streaks": self.tied_prompts.to_text() if self.tied_prompts else None,
            "carried": [draw.number for draw in self.carried],
        }

    def load_state_dict(self, state: SamplerState) -> None:
        self.position, self._has_prefetched = state["position"], False
        self.order.restore(state["mixture"], self.position)
        self.keep_rate = KeepRate(state["keep_rate"], state["keep_rate_draws"])
        self.carried = [self._draw(number) for number in state["carried"]]
        if self.config.data.train_batch_size:
            self.size_of_group = state["size_of_group"] or self.size_of_group
        if self.tied_prompts and state["tie_streaks"]:
            self.tied_prompts.load_text(state["tie_streaks"])


def _possibly_needed(window: list[Draw], accepted: AcceptedDraws) -> int:
    """How many of the window's draws may still be needed: those up to where the known ones alone fill the batch."""
    missing = accepted.missing
    for count, draw in enumerate(window):
        if missing <= 0:
            return count
        if draw.is_scored:
            missing -= accepted.size_of(draw)
    return len(window)


class CurriculumSampler(Sampler):
    """A step draws the curriculum's new tasks first, and fills up from the training data."""

    def __init__(self, tasks: TaskSet, rollouts: RolloutRunner, total_steps: int, curriculum: Curriculum) -> None:
        super().__init__(tasks, rollouts, total_steps)
        self.curriculum = curriculum
        self.inserted = 0  # how many of the draws so far were the curriculum's
        self._new_tasks: dict[int, Task] = {}  # this step's, by their draw's number

    def collect(self, step: int, watch: Stopwatch) -> tuple[list[Group], Metrics]:
        with watch("curriculum"):
            tasks, curriculum_metrics = self.curriculum.new_tasks(step, self._first_prompts)
        self._new_tasks = dict(enumerate(tasks, self.position))
        self.inserted += len(tasks)
        groups, metrics = super().collect(step, watch)
        self.inserted -= sum(number >= self.position for number in self._new_tasks)  # the batch filled before these
        self.curriculum.observe(groups)
        return groups, metrics | curriculum_metrics

    def task(self, number: int) -> Task:
        return self._new_tasks.get(number) or super().task(number - self.inserted)

    def _first_prompts(self, tasks: list[Task]) -> list[Prompt | None]:
        draws = [Draw(0, task, derive_seed(self.config.worker.rollout.seed, task.id)) for task in tasks]
        return self.rollouts.first_prompts(draws, self.spec.sampling)

    def state_dict(self) -> SamplerState:
        return super().state_dict() | {"failures": self.curriculum.failures, "proposed": self.inserted}

    def load_state_dict(self, state: SamplerState) -> None:
        super().load_state_dict(state)
        self.curriculum.failures, self.inserted = state["failures"], state["proposed"]
