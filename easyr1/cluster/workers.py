"""All the workers as one: work is dealt out whole group by whole group, and the answers come back in order."""

import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from easyr1.cluster.dealing import deal, in_order
from easyr1.cluster.engines import Engines
from easyr1.cluster.executor import Executor
from easyr1.config.schema import Config
from easyr1.learner.fast_paths import FastPaths
from easyr1.learner.learner import BranchScores, Role, Trained, UpdateResult
from easyr1.learner.objective import Totals
from easyr1.memory.activations import Longest
from easyr1.records import Trunk


class Workers:
    def __init__(self, config: Config, executor: Executor, engines: Executor | None = None) -> None:
        """Without `engines`, the learners' ranks generate too."""
        self.config, self.executor = config, executor
        self.engines = Engines(config, engines or executor)
        self.version = 0  # counts the changes to the actor's weights
        self.updates = 0  # and to any model's
        self._engines_are_current = False

    def sync(self) -> None:
        """Before every generation."""
        self.engines.version = self.version
        if not self._engines_are_current:
            self.executor.all("sync", self.version)
            self._engines_are_current = True

    def evaluate(self, trunks: list[Trunk], role: Role) -> BranchScores:
        return in_order(*self._on_learners("evaluate", trunks, role))

    def update(
        self, trunks: list[Trunk], totals: Totals, role: Trained, lr: float, profile: bool, ends_step: bool
    ) -> UpdateResult:
        """One optimizer step. With `ends_step` it is this model's last before the next generation."""
        hands, results = self._on_learners("update", trunks, role, totals, lr, profile, ends_step)
        self.updates += (applied := math.isfinite(results[0].grad_norm))
        self.version += applied and role == "actor"
        metrics: dict[str, float] = defaultdict(float)
        for result in results:
            for name, value in result.metrics.items():
                metrics[name] += value
        scores = in_order(hands, [result.scores for result in results])
        tokens, flops = sum(each.packed_tokens for each in results), sum(each.flops for each in results)
        compiled = min(each.compiled_layers for each in results)  # a rank may have fallen back alone
        return replace(
            results[0],
            metrics=dict(metrics),
            scores=scores,
            packed_tokens=tokens,
            flops=flops,
            compiled_layers=compiled,
        )

    def _on_learners(
        self, method: str, trunks: list[Trunk], role: Role, *arguments: Any
    ) -> tuple[list[list[int]], list[Any]]:
        """Ranks of one Ulysses group get the same trunks and give the same answer."""
        width = (self.config.worker.critic if role == "critic" else self.config.worker.actor).ulysses_size
        hands = deal([trunk.tokens for trunk in trunks], self.executor.size // width)
        self._engines_are_current = False  # they sleep, and forget their weights
        answers = self.executor.each(method, lambda rank: [[trunks[i] for i in hands[rank // width]], role, *arguments])
        return hands, answers[::width]

    def fast_paths(self) -> FastPaths:
        """The actor's. All ranks have the same."""
        return self.executor.first("fast_paths")

    def card_memory(self) -> int | None:
        """Bytes of the smallest GPU. None on CPUs."""
        return min(filter(None, self.executor.all("card_memory")), default=None)

    def adopt_plan(self, config: Config) -> None:
        self.executor.all("adopt_plan", config)

    def try_worst_packs(self, longest: Longest) -> float:
        """Returns the least share of its memory that any rank had to spare."""
        self._engines_are_current = False
        return min(self.executor.all("try_worst_packs", longest))

    def usage(self) -> dict[str, float]:
        """The largest of any rank."""
        answers = self.executor.all("usage")
        return {name: max(each.get(name, 0) for each in answers) for name in answers[0]}

    def checkpoint_size(self) -> tuple[int, int]:
        return self.executor.first("stored.size")

    def start_save(self, checkpoint: Path) -> None:
        self.executor.all("stored.start_save", checkpoint)

    def save_outcome(self) -> bool | BaseException:
        """Safe from any thread."""
        return self.executor.first("stored.save_outcome")

    def restore(self, checkpoint: Path, foreign: bool) -> dict[str, bool]:
        """Whether the checkpoint had each thing that this run needs beside the actor's weights."""
        return self.executor.all("stored.restore", checkpoint, foreign)[0]
