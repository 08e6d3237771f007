"""Running a reward over dumped rollouts, for `easyr1 score` and for an evaluation whose responses are stored."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from easyr1.rewards.pool import GroupScores
from easyr1.rewards.routing import Rewards, route_of
from easyr1.tracking.rollout_dump import DumpedGroup

_RESPONSES_PER_CALL = 64


def score_groups(groups: Iterable[DumpedGroup], rewards: Rewards) -> Iterator[tuple[DumpedGroup, Any]]:
    """Each group with its new scores, in order. Few calls are pending, so memory does not grow with the dump."""
    max_pending = 2 * max(pool.size for pool in rewards.pools.values())
    pending: deque[tuple[list[DumpedGroup], Future[GroupScores]]] = deque()

    def finish_oldest() -> Iterator[tuple[DumpedGroup, Any]]:
        call, future = pending.popleft()
        return zip(call, future.result(), strict=True)

    for call in _split_into_calls(groups):
        locations = [f"step {group.step}, {group.task_id}" for group in call]
        inputs = [group.inputs + group.failed for group in call]
        routes = [route_of(group.task_id, own[0].get("dataset", "")) for group, own in zip(call, inputs, strict=True)]
        pending.append((call, rewards.submit(inputs, locations, routes)))
        if len(pending) > max_pending:
            yield from finish_oldest()
    while pending:
        yield from finish_oldest()


def _split_into_calls(groups: Iterable[DumpedGroup]) -> Iterator[list[DumpedGroup]]:
    """Batch the groups for the reward function. As in training, a call holds whole groups of one step and split."""
    call: list[DumpedGroup] = []
    for group in groups:
        responses = sum(len(member.inputs) + len(member.failed) for member in [*call, group])
        if call and (responses > _RESPONSES_PER_CALL or (group.step, group.split) != (call[0].step, call[0].split)):
            yield call
            call = []
        call.append(group)
    if call:
        yield call
