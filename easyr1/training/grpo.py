"""What a step does with its groups: rewards become advantages, and advantages become updates.

Other methods are subclasses.
"""

from typing import Any

import numpy as np
import torch

from easyr1.algorithms.advantages import Advantages, Estimator, GroupRewards, TurnFacts
from easyr1.algorithms.kl import KlController, sampled_kl
from easyr1.cluster.workers import Workers
from easyr1.config.schema import LOSSES, Config
from easyr1.learner.learner import BranchScores
from easyr1.records import Branch, Group, Trunk
from easyr1.tracking.metrics import spread
from easyr1.training.batch import LOG_PROB, Batch, MiniBatch, paired
from easyr1.training.stopwatch import Stopwatch
from easyr1.training.updater import Updater


class Grpo:
    def __init__(self, config: Config, workers: Workers, estimator: Estimator, total_steps: int) -> None:
        self.config, self.workers, self.estimator = config, workers, estimator
        self.algorithm, self.actor = config.algorithm, config.worker.actor
        self.updater = Updater(config, workers, "actor", total_steps)
        self.kl = KlController(self.algorithm)
        self.kl_in_loss = config.uses_kl and self.algorithm.use_kl_loss
        self.kl_in_reward = config.uses_kl and not self.algorithm.use_kl_loss
        # A user's loss may have terms that need no advantage.
        self.skips_inert = not (self.kl_in_loss or self.algorithm.entropy_coef) and self.actor.loss_type in LOSSES

    def evaluate(self, batch: Batch, watch: Stopwatch) -> None:
        """The passes that advantages or the KL term need."""
        if self.config.uses_kl and self.algorithm.kl_penalty != "full":
            with watch("ref"):
                batch.record_reference(batch.trunks, self.workers.evaluate(batch.trunks, "reference"))
        if self.kl_in_reward:
            self.score_old(batch, batch.trunks, watch)

    def assign_advantages(self, batch: Batch) -> dict[str, float]:
        metrics = {}
        penalties = {branch: np.zeros(len(branch.ids)) for branch in batch.branches}
        if self.kl_in_reward:
            divergences = {branch: self._divergence(branch) for branch in batch.branches}
            penalties = {branch: self.kl.coef * each for branch, each in divergences.items()}
            mean = float(np.mean([each.mean() for each in divergences.values()]))
            metrics = {"actor/kl_penalty": mean, "actor/kl_coef": self.kl.coef}
            self.kl.update(mean, len(divergences))

        rewards = [_rewards(group, batch, penalties) for group in batch.groups]
        advantages = [each for group in self.estimate(batch, rewards) for each in group]
        episodes = [episode for group in batch.groups for episode in group.episodes]
        for episode, values in zip(episodes, advantages, strict=True):
            episode.advantage = float(values.mean())
            batch.spread_over(episode, "advantages", values)

        per_token = np.concatenate(advantages)
        return {
            **metrics,
            **spread("critic/score", [episode.reward for episode in episodes]),
            **spread("critic/rewards", np.concatenate([each.rewards for each in rewards])),
            **spread("critic/advantages", per_token),
            **spread("critic/returns", per_token),  # without a critic they are the same
        }

    def estimate(self, batch: Batch, rewards: list[GroupRewards]) -> Advantages:
        return self.estimator(rewards)

    def _divergence(self, branch: Branch) -> np.ndarray:
        if self.algorithm.kl_penalty == "full":
            return np.asarray(branch.full_kl, np.float64)
        pair = (torch.tensor(each, dtype=torch.float64) for each in (branch.old_log_probs, branch.ref_log_probs))
        return sampled_kl(self.algorithm.kl_penalty, *pair).numpy()

    def plan(self, batch: Batch, watch: Stopwatch) -> list[MiniBatch]:
        """The first mini-batch needs no pass for its old log-probs: its update starts from those very weights."""
        mini_batches = batch.mini_batches(self.actor.global_batch_size, self.skips_inert)
        self.score_old(batch, [trunk for each in mini_batches[1:] for trunk in each.trunks], watch)
        return mini_batches

    def score_old(self, batch: Batch, trunks: list[Trunk], watch: Stopwatch) -> None:
        if trunks := [trunk for trunk in trunks if trunk.branches[0].old_log_probs is None]:
            with watch("old"):
                batch.record_old(trunks, self.workers.evaluate(trunks, "actor"))

    def update(self, batch: Batch, mini_batches: list[MiniBatch], watch: Stopwatch) -> dict[str, float]:
        def keep_first_scores(trunks: list[Trunk], scores: BranchScores) -> None:
            if trunks and trunks[0].branches[0].old_log_probs is None:
                batch.record_old(trunks, scores)

        metrics = self.updater.run(batch.step, mini_batches, watch, keep_first_scores)
        return metrics | ({"actor/kl_coef": self.algorithm.kl_coef} if self.kl_in_loss else {})

    def drift(self, batch: Batch) -> float:
        """The mean change that this step made to the log-probs of one of its prompts' responses."""
        scored = (Trunk(t.prompt, [b for b in t.branches if b.old_log_probs is not None]) for t in batch.trunks)
        trunks = [next(trunk for trunk in scored if trunk.branches)]
        pairs = paired(trunks, self.workers.evaluate(trunks, "actor"))
        return float(np.abs(np.concatenate([now[:, LOG_PROB] - each.old_log_probs for each, now in pairs])).mean())

    def state_dict(self) -> dict[str, Any]:
        return {"estimator": self.estimator.state_dict(), "kl": self.kl.state_dict(), "skips": self.updater.skips}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.estimator.load_state_dict(state["estimator"])
        self.kl.load_state_dict(state["kl"])
        self.updater.skips = state["skips"]


def _rewards(group: Group, batch: Batch, penalties: dict[Branch, np.ndarray]) -> GroupRewards:
    """An episode is one response here: its turns' tokens, end to end."""
    token_rewards = [-np.concatenate([penalties[b] for b in batch.branches_in(each)]) for each in group.episodes]
    for rewards, episode in zip(token_rewards, group.episodes, strict=True):
        rewards[-1] += episode.reward
    has_video = any(medium.shape.kind == "video" for medium in group.task.media)
    turns = [[TurnFacts(len(turn.ids), turn.valid) for turn in episode.turns] for episode in group.episodes]
    return GroupRewards(token_rewards, group.task.columns, has_video, group.greedy_reward, turns)
