"""All of a run's reward functions: which ones score each set, and how their scores add up."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Self

import numpy as np

from easyr1.config.schema import Config, RewardConfig
from easyr1.config.sets import SETS_KEYS, RewardTerm, sets_of, terms_of
from easyr1.records import Group
from easyr1.rewards.inputs import RewardInput, RewardScore
from easyr1.rewards.pool import GroupScores, RewardPool

_EPSILON = 1e-6


def route_of(task_id: str, dataset: str) -> str:
    """A row's set, such as `train/charts` or `val/charts`. The two may have different rewards."""
    return f"{task_id.partition('/')[0]}/{dataset}"


def rewards_by_route(config: Config) -> dict[str, RewardConfig]:
    """The reward of each set that is scored. The route `""` is for those that have no name in the config."""
    routes = {}
    for sets_key in SETS_KEYS:
        is_scored = config.generates if sets_key == "val_files" else config.needs.rollouts
        for own in sets_of(config, sets_key) if is_scored else ():
            name = f"{sets_key.removesuffix('_files')}/{own.name.replace('/', '_')}" if own.name else ""
            if own.reward.is_set:
                routes[name] = own.reward
    return routes


def open_rewards(config: Config) -> AbstractContextManager["Rewards | None"]:
    """The run's rewards, or None if it has none to call."""
    routes = rewards_by_route(config)
    return Rewards(routes) if routes else nullcontext()


class Rewards:
    """Each distinct function has a `RewardPool`, however many sets use it."""

    def __init__(self, routes: dict[str, RewardConfig]) -> None:
        self.routes = routes
        self.terms = {route: terms_of(reward) for route, reward in routes.items()}
        self.pools: dict[str, RewardPool] = {}  # by the text of their settings
        distinct = {repr(term.settings): term.settings for terms in self.terms.values() for term in terms}
        with ExitStack() as stack:
            for text, settings in distinct.items():
                self.pools[text] = stack.enter_context(RewardPool(settings, pools=len(distinct)))
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def wait_ready(self) -> None:
        for pool in self.pools.values():
            pool.wait_ready()

    @property
    def needs_ids(self) -> bool:
        return any(pool.needs_ids for pool in self.pools.values())

    def expect_calls_of(self, responses: int) -> None:
        for pool in self.pools.values():
            pool.expect_calls_of(responses)

    def submit(self, groups: list[list[RewardInput]], locations: list[str], routes: list[str]) -> Future[GroupScores]:
        """Score whole groups, as `RewardPool.submit` does. `routes` has each group's `route_of`."""
        terms = [self.terms.get(route) or self.terms.get("", []) for route in routes]
        members: dict[str, list[int]] = defaultdict(list)  # the groups that each pool scores
        for index, own_terms in enumerate(terms):
            for pool in dict.fromkeys(repr(term.settings) for term in own_terms):
                members[pool].append(index)
        calls = {
            pool: self.pools[pool].submit([groups[index] for index in indices], [locations[index] for index in indices])
            for pool, indices in members.items()
        }

        def combine() -> GroupScores:
            found = {pool: dict(zip(members[pool], call.result(), strict=True)) for pool, call in calls.items()}
            return [
                [
                    _weighted_sum([(term, found[repr(term.settings)][index][response]) for term in terms[index]])
                    for response in range(len(group))
                ]
                for index, group in enumerate(groups)
            ]

        return _after_all(calls.values(), combine)

    def normalize(self, group: Group) -> None:
        """If its set asks for it, give each episode the weighted sum of its standardised scores (GDPO, 2601.05242).

        A function with a wide range then counts no more than its weight says.
        """
        route = route_of(group.task.id, group.task.dataset)
        route = route if route in self.routes else ""
        if group.episodes and route in self.routes and self.routes[route].normalize:
            total = np.zeros(len(group.episodes))
            for term in self.terms[route]:
                values = np.array([episode.scores[term.name] for episode in group.episodes])
                total += term.weight * (values - values.mean()) / (values.std() + _EPSILON)
            for episode, reward in zip(group.episodes, total.tolist(), strict=True):
                episode.normalized_reward = reward


def _weighted_sum(parts: list[tuple[RewardTerm, RewardScore | None]]) -> RewardScore | None:
    """One response's scores: the sum as `overall`, and each function's under its name. None if any has failed."""
    combined: RewardScore = {}
    for term, scores in parts:
        if scores is None or not term.name:
            return scores
        combined |= {f"{term.name}_{name}": value for name, value in scores.items() if name != "overall"}
    combined |= {term.name: scores["overall"] for term, scores in parts if scores}
    # An agent's set may have no function at all, and keeps the agent's scores.
    return {"overall": math.fsum(term.weight * combined[term.name] for term, _ in parts), **combined} if parts else {}


def _after_all(calls: Iterable[Future[GroupScores]], combine: Callable[[], GroupScores]) -> Future[GroupScores]:
    """A future of `combine()`, once the calls are done. Cancelling it cancels them."""
    calls, lock = list(calls), threading.Lock()
    result: Future[GroupScores] = Future()

    def finish(_: object) -> None:
        with lock, suppress(InvalidStateError):  # it may have been cancelled meanwhile
            if not result.done() and all(call.done() for call in calls):
                try:
                    result.set_result(combine())
                except Exception as error:
                    result.set_exception(error)

    def cancel_calls(_: object) -> None:
        if result.cancelled():
            for call in calls:
                call.cancel()

    result.add_done_callback(cancel_calls)
    for call in calls:
        call.add_done_callback(finish)
    finish(None)
    return result
