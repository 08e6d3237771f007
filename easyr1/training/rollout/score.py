"""Scoring groups while others still generate, in calls that never depend on timing, and noticing a set that fails."""

import concurrent.futures
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from easyr1.data.dataset import TaskSet
from easyr1.messages import UserError
from easyr1.records import Group, Task
from easyr1.rewards.inputs import RewardInput
from easyr1.rewards.pool import GroupScores
from easyr1.rewards.routing import Rewards, route_of
from easyr1.training.interrupts import Interrupts
from easyr1.training.rollout.generate import Draw

_IDLE_SECONDS = 0.2  # between looks at Ctrl-C
_ENOUGH_ROWS = 4  # fewer may all fail by chance


class _RewardCall(NamedTuple):
    draws: list[Draw]
    groups: list[Group]
    future: concurrent.futures.Future[GroupScores]
    sent_at: int  # in forward passes since generation began


class ScoringQueue:
    """A draw waits here until it is sent, and counts as scored only once someone has waited for it.

    A score that has arrived early is never looked at early. So no decision depends on how fast the reward is.
    """

    def __init__(
        self,
        rewards: Rewards,
        inputs_of: Callable[[Group], list[RewardInput]],
        draws_per_call: int,
        interrupts: Interrupts,
    ) -> None:
        self.rewards, self.inputs_of, self.interrupts = rewards, inputs_of, interrupts
        self.draws_per_call = draws_per_call
        self.waiting: list[Draw] = []  # generated, and not yet sent
        self._calls: list[_RewardCall] = []

    def send(self, draws: Iterable[Draw], now: int) -> None:
        """Send those of the draws that are waiting, in the order drawn."""
        chosen = set(draws)
        ready = sorted((draw for draw in self.waiting if draw in chosen), key=lambda draw: draw.number)
        self.waiting = [draw for draw in self.waiting if draw not in chosen]
        for start in range(0, len(ready), self.draws_per_call):
            part = ready[start : start + self.draws_per_call]
            # The greedy baselines go apart, or a reward that compares a row's responses would count them in.
            for candidates in ([draw.greedy for draw in part], [draw.group for draw in part]):
                if groups := [group for group in candidates if group and group.episodes]:
                    inputs = [self.inputs_of(group) for group in groups]
                    routes = [route_of(group.task.id, group.task.dataset) for group in groups]
                    future = self.rewards.submit(inputs, [group.task.location for group in groups], routes)
                    self._calls.append(_RewardCall(part, groups, future, now))

    def sent_by(self, passes: int) -> list[Draw]:
        """The unscored draws that were sent when at most this many passes had run."""
        return [draw for call in self._calls if call.sent_at <= passes for draw in call.draws]

    def wait_for(self, draws: list[Draw], now: int) -> None:
        """Have these generated draws scored, and with them any that share their calls."""
        self.send(draws, now)
        wanted, scored = set(draws), set(draws)
        calls = [call for call in self._calls if wanted.intersection(call.draws)]
        self._calls = [call for call in self._calls if not wanted.intersection(call.draws)]
        for call in calls:
            for group, scores in zip(call.groups, await_scores(call.future, self.interrupts.check), strict=True):
                _apply_scores(group, scores)
                self.rewards.normalize(group)
            scored.update(call.draws)
        for draw in scored:
            mark_scored(draw)

    def discard(self, draws: list[Draw]) -> None:
        """These draws' scores are no longer needed. Calls for them alone are cancelled, if they have not begun."""
        chosen = set(draws)
        self.waiting = [draw for draw in self.waiting if draw not in chosen]
        for call in self._calls:
            if chosen.issuperset(call.draws):
                call.future.cancel()
        self._calls = [call for call in self._calls if not chosen.issuperset(call.draws)]


def await_scores(future: concurrent.futures.Future[GroupScores], check_interrupts: Callable[[], None]) -> GroupScores:
    """Block until a call of the reward has ended, without becoming deaf to Ctrl-C."""
    while not concurrent.futures.wait([future], timeout=_IDLE_SECONDS).done:
        check_interrupts()
    return future.result()


def mark_scored(draw: Draw) -> None:
    draw.is_scored = True
    if draw.group and draw.greedy and draw.greedy.episodes:
        draw.group.greedy_reward = draw.greedy.episodes[0].reward


def _apply_scores(group: Group, scores: list[dict[str, float] | None]) -> None:
    """Give each episode its scores. One that could not be scored moves to the group's `failed`."""
    episodes, group.episodes = group.episodes, []
    for episode, own_scores in zip(episodes, scores, strict=True):
        if own_scores is not None:
            episode.scores = episode.scores | own_scores
            group.episodes.append(episode)
        else:
            group.failed.append(episode)


def wholly_failed(name: str, responses: int) -> UserError:
    return UserError(
        f"None of the {responses:,} responses to {name} could be scored, so the run would leave that set out. The "
        "warnings above show why. Fix the reward, or remove the set, or set worker.reward.max_failure_share=1."
    )


class SetFailures:
    """Stops the run if a whole dataset cannot be scored. In a mixture it may be too small for the failure limit."""

    def __init__(self, tasks: TaskSet, max_failure_share: float) -> None:
        watched = {name: len(rows) for name, rows in tasks.sources.items() if len(rows) > 1 and max_failure_share < 1}
        self.enough_rows = {name: min(rows, _ENOUGH_ROWS) for name, rows in watched.items()}
        self.failed_rows: dict[str, set[str]] = defaultdict(set)
        self.failed_responses: Counter[str] = Counter()

    def observe(self, groups: list[Group], n: int) -> None:
        for group in groups:
            if group.size != 0:  # or a plugin has chosen to train on none
                self.record(group.task, bool(group.episodes), n)

    def record(self, task: Task, is_scored: bool, n: int) -> None:
        """Note whether any of a row's `n` responses was scored."""
        for source in task.sources:
            if is_scored:
                self.enough_rows.pop(source, None)
            elif source in self.enough_rows:
                self.failed_rows[source].add(task.id)
                self.failed_responses[source] += n

    def check(self) -> None:
        for source, rows in self.failed_rows.items():
            if len(rows) >= self.enough_rows.get(source, len(rows) + 1):
                raise wholly_failed(source, self.failed_responses[source])
