"""All the workers as one: work is dealt out whole group by whole group, and the answers come back in order."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from easyr1.cluster.executor import Executor, InProcess
from easyr1.cluster.ray_cluster import connected
from easyr1.cluster.worker import WorkerSpec
from easyr1.config.schema import Config
from easyr1.data.prompts import RowError
from easyr1.learner.learner import BranchScores, Role, UpdateResult
from easyr1.learner.objective import Totals
from easyr1.messages import UserError
from easyr1.records import Prompt, Task, Trunk
from easyr1.rollout.engine import Completion, Request


def cluster_for(config: Config) -> AbstractContextManager[None]:
    """It outlives any one set of workers, so that they can be restarted."""
    return connected(config) if config.world_size > 1 else nullcontext()


@contextmanager
def started_workers(spec: WorkerSpec) -> Iterator["Workers"]:
    executor: Executor
    if spec.config.world_size == 1:
        executor = InProcess(spec)
    else:
        from easyr1.cluster.ray_executor import RayExecutor

        executor = RayExecutor(spec)
    try:
        yield Workers(spec.config, executor)
    finally:
        executor.close()


def deal(costs: Sequence[float], hands: int) -> list[list[int]]:
    """Indices for each hand, in order. The dearest goes first, to the lightest hand."""
    loads = [(0.0, hand) for hand in range(hands)]
    dealt: list[list[int]] = [[] for _ in range(hands)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, hand = loads[0]
        heapq.heapreplace(loads, (load + costs[index], hand))
        dealt[hand].append(index)
    return [sorted(hand) for hand in dealt]


def _in_order(hands: list[list[int]], answers: Sequence[Sequence[Any]]) -> list[Any]:
    pairs = (pair for hand, answer in zip(hands, answers, strict=True) for pair in zip(hand, answer, strict=True))
    return [value for _, value in sorted(pairs, key=lambda pair: pair[0])]


class Workers:
    def __init__(self, config: Config, executor: Executor) -> None:
        self.executor, self.size = executor, config.world_size
        self.ranks_per_engine = config.worker.rollout.tensor_parallel_size
        self.ranks_per_pack = config.worker.actor.ulysses_size
        self.version = 0  # counts the changes to the actor's weights
        self._engines_are_current = False

    def prefetch(self, tasks: list[Task]) -> None:
        """Decode in the background what `prepare` will be asked for next."""
        self._each("prefetch", lambda rank: [tasks[rank :: self.size]])

    def prepare(self, tasks: list[Task]) -> list[Prompt | RowError]:
        hands = [list(range(rank, len(tasks), self.size)) for rank in range(self.size)]
        return _in_order(hands, self._each("prepare", lambda rank: [tasks[rank :: self.size]]))

    def sync(self) -> None:
        if not self._engines_are_current:
            self._all("sync", self.version)
            self._engines_are_current = True

    def generate(self, requests: list[Request]) -> Generator[list[Completion], None, None]:
        """Yields what has finished, often, even if that is nothing. Closing the generator abandons the rest."""
        width, executor = self.ranks_per_engine, self.executor
        hands = deal(
            [len(each.prompt.ids) + each.n * each.sampling.max_tokens for each in requests], self.size // width
        )
        self._each("submit", lambda rank: [[requests[index] for index in hands[rank // width]]])
        missing = {engine: len(hand) for engine, hand in enumerate(hands) if hand}
        running: dict[int, list[Any]] = {}
        try:
            while missing:
                for engine in missing.keys() - running.keys():
                    running[engine] = [executor.start(engine * width + rank, "advance") for rank in range(width)]
                engine = list(running)[
                    executor.first_done([call for calls in running.values() for call in calls]) // width
                ]
                completions = executor.results(running.pop(engine))[0]  # the ranks of an engine all answer alike
                self._require_current(completions)
                missing[engine] -= len(completions)
                if not missing[engine]:
                    del missing[engine]
                yield completions
        finally:
            if missing and not executor.broken:
                self._all("abort")

    def _require_current(self, completions: list[Completion]) -> None:
        # By version, since bf16 noise can hide a missed sync from the log-prob gap.
        if stale := [each.policy_version for each in completions if each.policy_version != self.version]:
            raise UserError(
                f"The engine sampled from version {stale[0]} of the weights, but the actor is at version "
                f"{self.version}: a weight sync was missed. This is a fault in easyr1. Please report it."
            )

    def evaluate(self, trunks: list[Trunk], role: Role) -> BranchScores:
        return _in_order(*self._on_learners("evaluate", trunks, role))

    def update(self, trunks: list[Trunk], totals: Totals, lr: float, profile: bool = False) -> UpdateResult:
        hands, results = self._on_learners("update", trunks, totals, lr, profile)
        self.version += math.isfinite(results[0].grad_norm)
        metrics: dict[str, float] = defaultdict(float)
        for result in results:
            for name, value in result.metrics.items():
                metrics[name] += value
        scores = _in_order(hands, [result.scores for result in results])
        tokens, flops = sum(each.packed_tokens for each in results), sum(each.flops for each in results)
        return UpdateResult(dict(metrics), results[0].grad_norm, scores, tokens, flops)

    def _on_learners(self, method: str, trunks: list[Trunk], *arguments: Any) -> tuple[list[list[int]], list[Any]]:
        """Ranks of one Ulysses group get the same trunks and give the same answer."""
        width = self.ranks_per_pack
        hands = deal([trunk.tokens for trunk in trunks], self.size // width)
        self._engines_are_current = False  # they sleep, and forget their weights
        answers = self._each(method, lambda rank: [[trunks[index] for index in hands[rank // width]], *arguments])
        return hands, answers[::width]

    def usage(self) -> dict[str, float]:
        """The largest of any rank."""
        answers = self._all("usage")
        return {name: max(each.get(name, 0) for each in answers) for name in answers[0]}

    def checkpoint_size(self) -> tuple[int, int]:
        return self._on_rank_0("stored.size")

    def start_save(self, actor_folder: Path) -> None:
        self._all("stored.start_save", actor_folder)

    def save_outcome(self) -> bool | BaseException:
        """Safe from any thread."""
        return self._on_rank_0("stored.save_outcome")

    def restore(self, actor_folder: Path, foreign: bool) -> bool:
        return self._all("stored.restore", actor_folder, foreign)[0]

    def _on_rank_0(self, method: str) -> Any:
        return self.executor.results([self.executor.start(0, method)])[0]

    def _all(self, method: str, *arguments: Any) -> list[Any]:
        return self._each(method, lambda _: arguments)

    def _each(self, method: str, arguments_of: Callable[[int], Sequence[Any]]) -> list[Any]:
        return self.executor.results(
            [self.executor.start(rank, method, *arguments_of(rank)) for rank in range(self.size)]
        )
