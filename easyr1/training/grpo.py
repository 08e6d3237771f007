"""What a step does with its groups: rewards become advantages, and advantages become updates."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from easyr1.algorithms.advantages import Estimator, GroupRewards
from easyr1.algorithms.kl import KlController, sampled_kl
from easyr1.cluster.workers import Workers
from easyr1.config.schema import LOSSES, Config
from easyr1.messages import UserError, log
from easyr1.records import Branch, Trunk
from easyr1.tracking.metrics import spread
from easyr1.training.batch import Batch, MiniBatch
from easyr1.training.stopwatch import Stopwatch

MOST_SKIPS_IN_A_ROW = 3


@dataclass
class UpdateReport:
    metrics: dict[str, float]
    packed_tokens: int  # in one epoch
    unshared_tokens: int  # the same responses, each with its own prompt
    flops: float


class Grpo:
    def __init__(self, config: Config, workers: Workers, estimator: Estimator) -> None:
        self.config, self.workers, self.estimator = config, workers, estimator
        self.algorithm, self.actor = config.algorithm, config.worker.actor
        self.kl = KlController(self.algorithm)
        self.kl_in_loss = config.uses_kl and self.algorithm.use_kl_loss
        self.kl_in_reward = config.uses_kl and not self.algorithm.use_kl_loss
        # A user's loss may have terms that need no advantage.
        self.skips_inert = not (self.kl_in_loss or self.algorithm.entropy_coef) and self.actor.loss_type in LOSSES
        self.skips_in_a_row = 0

    def evaluate(self, batch: Batch, watch: Stopwatch) -> None:
        """The passes that advantages or the KL term need."""
        if self.config.uses_kl and self.algorithm.kl_penalty != "full":
            with watch("ref"):
                batch.record_reference(batch.trunks, self.workers.evaluate(batch.trunks, "reference"))
        if self.kl_in_reward:
            self._score_old(batch, batch.trunks, watch)

    def assign_advantages(self, batch: Batch) -> dict[str, float]:
        metrics = {}
        penalties = {branch: np.zeros(len(branch.ids)) for branch in batch.branches}
        if self.kl_in_reward:
            divergences = {branch: self._divergence(branch) for branch in batch.branches}
            penalties = {branch: self.kl.coef * each for branch, each in divergences.items()}
            mean = float(np.mean([each.mean() for each in divergences.values()]))
            metrics = {"actor/kl_penalty": mean, "actor/kl_coef": self.kl.coef}
            self.kl.update(mean, len(divergences))

        inputs = []
        for group, trunk in zip(batch.groups, batch.trunks, strict=True):
            token_rewards = [-penalties[branch] for branch in trunk.branches]
            for rewards, episode in zip(token_rewards, group.episodes, strict=True):
                rewards[-1] += episode.reward
            has_video = any(medium.shape.kind == "video" for medium in group.task.media)
            inputs.append(GroupRewards(token_rewards, group.task.columns, has_video, group.greedy_reward))
        advantages = [each for group in self.estimator(inputs) for each in group]
        episodes = [episode for group in batch.groups for episode in group.episodes]
        for branch, episode, values in zip(batch.branches, episodes, advantages, strict=True):
            branch.advantages, episode.advantage = values, float(values.mean())

        per_token = np.concatenate(advantages)
        return {
            **metrics,
            **spread("critic/score", [episode.reward for episode in episodes]),
            **spread("critic/rewards", np.concatenate([each.rewards for each in inputs])),
            **spread("critic/advantages", per_token),
            **spread("critic/returns", per_token),  # without a critic they are the same
        }

    def _divergence(self, branch: Branch) -> np.ndarray:
        if self.algorithm.kl_penalty == "full":
            return np.asarray(branch.full_kl, np.float64)
        pair = (torch.tensor(each, dtype=torch.float64) for each in (branch.old_log_probs, branch.ref_log_probs))
        return sampled_kl(self.algorithm.kl_penalty, *pair).numpy()

    def plan(self, batch: Batch, watch: Stopwatch) -> list[MiniBatch]:
        """The first mini-batch needs no pass for its old log-probs: its update starts from those very weights."""
        mini_batches = batch.mini_batches(self.actor.global_batch_size, self.skips_inert)
        if not self.kl_in_reward:
            self._score_old(batch, [trunk for each in mini_batches[1:] for trunk in each.trunks], watch)
        return mini_batches

    def _score_old(self, batch: Batch, trunks: list[Trunk], watch: Stopwatch) -> None:
        if trunks:
            with watch("old"):
                batch.record_old(trunks, self.workers.evaluate(trunks, "actor"))

    def update(self, batch: Batch, mini_batches: list[MiniBatch], lr: float, profile: bool) -> UpdateReport:
        sums: dict[str, float] = defaultdict(float)
        norms, packed_tokens, flops = [], 0, 0.0
        schedule = mini_batches * self.actor.ppo_epochs
        for mini_batch in schedule:
            trunks = mini_batch.trunks
            result = self.workers.update(trunks, mini_batch.totals, lr, profile)
            if trunks and trunks[0].branches[0].old_log_probs is None:
                batch.record_old(trunks, result.scores)
            packed_tokens, flops = packed_tokens + result.packed_tokens, flops + result.flops
            if self._was_applied(result.grad_norm):
                norms.append(result.grad_norm)
                for name, value in result.metrics.items():
                    sums[name] += value
        metrics = {f"actor/{name}": total / len(norms) for name, total in sums.items()}
        metrics |= {"actor/lr": lr, "actor/skipped_updates": len(schedule) - len(norms)}
        if norms:
            metrics["actor/grad_norm"] = float(np.mean(norms))
        if self.kl_in_loss:
            metrics["actor/kl_coef"] = self.algorithm.kl_coef
        computed = [trunk for each in mini_batches for trunk in each.trunks]
        unshared = sum(len(trunk.prompt.ids) + len(branch.ids) for trunk in computed for branch in trunk.branches)
        return UpdateReport(metrics, packed_tokens // self.actor.ppo_epochs, unshared, flops)

    def _was_applied(self, grad_norm: float) -> bool:
        self.skips_in_a_row = 0 if math.isfinite(grad_norm) else self.skips_in_a_row + 1
        if self.skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise UserError(
                f"The gradient was not finite in {self.skips_in_a_row} updates in a row. None was applied. Lower "
                "worker.actor.optim.lr, avoid fp16, and check any custom loss or estimator."
            )
        if self.skips_in_a_row:
            log.warning("The gradient is not finite, so this update is skipped.")
        return not self.skips_in_a_row

    def state_dict(self) -> dict[str, Any]:
        return {"estimator": self.estimator.state_dict(), "kl": self.kl.state_dict(), "skips": self.skips_in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.estimator.load_state_dict(state["estimator"])
        self.kl.load_state_dict(state["kl"])
        self.skips_in_a_row = state["skips"]
