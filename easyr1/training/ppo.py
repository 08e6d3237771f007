"""PPO: advantages from a critic, which trains beside the actor."""

import itertools
from typing import Any

import numpy as np

from easyr1.algorithms.advantages import Advantages, GroupRewards
from easyr1.algorithms.values import explained_variance, gae, whitened
from easyr1.records import Trunk
from easyr1.tracking.metrics import spread
from easyr1.training.batch import Batch, MiniBatch, paired
from easyr1.training.grpo import Grpo
from easyr1.training.stopwatch import Stopwatch
from easyr1.training.updater import Updater


class WithCritic(Grpo):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.critic_updater = Updater(self.config, self.workers, "critic", self.updater.total_steps)

    def score_values(self, trunks: list[Trunk], watch: Stopwatch) -> None:
        with watch("values"):
            for branch, output in paired(trunks, self.workers.evaluate(trunks, "critic")):
                branch.values = output[:, 0]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"critic_skips": self.critic_updater.skips}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.critic_updater.skips = state.get("critic_skips", 0)


class Ppo(WithCritic):
    def evaluate(self, batch: Batch, watch: Stopwatch) -> None:
        super().evaluate(batch, watch)
        self.score_values(batch.trunks, watch)

    def estimate(self, batch: Batch, rewards: list[GroupRewards]) -> Advantages:
        raw = []
        for group, given in zip(batch.groups, rewards, strict=True):
            for episode, token_rewards in zip(group.episodes, given.token_rewards, strict=True):
                values = np.concatenate([np.asarray(branch.values) for branch in batch.branches_in(episode)])
                raw.append(gae(token_rewards, values, self.algorithm.gamma, self.algorithm.lam))
                batch.spread_over(episode, "returns", (raw[-1] + values).astype(np.float32))
        advantages = iter(whitened(raw))
        return [list(itertools.islice(advantages, len(group.episodes))) for group in batch.groups]

    def assign_advantages(self, batch: Batch) -> dict[str, float]:
        metrics = super().assign_advantages(batch)
        values, returns = (np.concatenate([getattr(b, name) for b in batch.branches]) for name in ("values", "returns"))
        metrics["critic/vf_explained_var"] = explained_variance(values, returns)
        return metrics | spread("critic/values", values) | spread("critic/returns", returns)

    def plan(self, batch: Batch, watch: Stopwatch) -> list[MiniBatch]:
        if batch.step >= self.config.trainer.critic_warmup:
            return super().plan(batch, watch)
        self.score_old(batch, batch.trunks[:1], watch)  # for the log-prob guard
        return []

    def update(self, batch: Batch, mini_batches: list[MiniBatch], watch: Stopwatch) -> dict[str, float]:
        its_own = batch.mini_batches(self.config.worker.critic.global_batch_size, skip_inert=False)
        metrics = self.critic_updater.run(batch.step, its_own, watch)
        return metrics | (super().update(batch, mini_batches, watch) if mini_batches else {})
