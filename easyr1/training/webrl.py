"""WebRL. One step of the loop is one phase: the critic learns who succeeds, and then the actor follows it."""

import random
from typing import Any

import numpy as np

from easyr1.algorithms.values import explained_variance
from easyr1.algorithms.webrl import step_advantages, worth_replaying
from easyr1.learner.objective import Totals
from easyr1.records import Branch, Episode, Trunk
from easyr1.tracking.metrics import spread
from easyr1.training.batch import Batch, MiniBatch, branches_of
from easyr1.training.ppo import WithCritic
from easyr1.training.replay import Replay
from easyr1.training.rollouts import derive_seed
from easyr1.training.stopwatch import Stopwatch

_FEWEST_JUDGED = 64  # trajectories in one pass over the buffer


def success_probability(branch: Branch) -> float:
    return float(np.tanh(np.asarray(branch.values)[0] / 2) + 1) / 2  # the sigmoid, without overflow


class WebRl(WithCritic):
    def __init__(self, *arguments: Any, replay: Replay) -> None:
        super().__init__(*arguments)
        self.settings, self.replay = self.algorithm.webrl, replay
        self._trajectories: list[Batch] = []  # replayed ones, whole: a step's advantage needs the next one's value
        self._replayed: list[Trunk] = []  # their steps that are trained on
        self._critic_metrics: dict[str, float] = {}

    def evaluate(self, batch: Batch, watch: Stopwatch) -> None:
        """The old log-probs are the reference: the actor as this phase began."""
        self.score_old(batch, batch.trunks, watch)
        self._choose_replay(batch, watch)
        everything = [batch, *self._trajectories]
        for each in everything:
            for episode in _episodes(each):
                tokens = sum(len(turn.ids) for turn in episode.turns)
                each.spread_over(episode, "returns", np.full(tokens, self._succeeded(episode), np.float32))
        mini_batches = self._mini_batches(batch, self.config.worker.critic.global_batch_size)
        self._critic_metrics = self.critic_updater.run(batch.step, mini_batches, watch)
        self.score_values([trunk for each in everything for trunk in each.trunks], watch)

    def _choose_replay(self, batch: Batch, watch: Stopwatch) -> None:
        """In random order, and only until there is enough, so that a large buffer costs no more than a small one."""
        settings, groups = self.settings, self.replay.groups()
        random.Random(derive_seed(self.config.data.seed, "replay", batch.step)).shuffle(groups)
        room, size = int(settings.replay_ratio * len(batch.branches)), max(_FEWEST_JUDGED, len(batch.groups))
        self._trajectories, self._replayed = [], []
        for start in range(0, len(groups), size):
            if not room:
                break
            judged = [Batch(batch.step, [group]) for group in groups[start : start + size]]
            self.score_old(judged[0], [trunk for each in judged for trunk in each.trunks], watch)
            for trajectory in judged:
                limits = settings.replay_low, settings.replay_high
                worthy = [b for b in trajectory.branches if worth_replaying(np.asarray(b.old_log_probs), *limits)]
                chosen = worthy[:room]
                parts = (Trunk(t.prompt, [b for b in t.branches if b in chosen]) for t in trajectory.trunks)
                self._replayed += [trunk for trunk in parts if trunk.branches]
                self._trajectories += [trajectory] * bool(chosen)
                room -= len(chosen)

    def _mini_batches(self, batch: Batch, groups_each: int) -> list[MiniBatch]:
        """The replayed steps are spread evenly over the fresh ones' mini-batches."""
        fresh = batch.mini_batches(groups_each, skip_inert=False)
        mixed = [each.trunks + self._replayed[index :: len(fresh)] for index, each in enumerate(fresh)]
        return [MiniBatch(trunks, Totals.of(branches_of(trunks))) for trunks in mixed]

    def assign_advantages(self, batch: Batch) -> dict[str, float]:
        for each in [batch, *self._trajectories]:
            for episode in _episodes(each):
                branches = each.branches_in(episode)
                values = np.array([success_probability(branch) for branch in branches])
                advantages = step_advantages(values, self._succeeded(episode), self.settings.lam)
                episode.advantage = float(advantages.mean())
                for branch, advantage in zip(branches, advantages, strict=True):
                    branch.advantages = np.full(len(branch.ids), advantage, np.float32)
        values = np.array([success_probability(branch) for branch in batch.branches])
        outcomes, advantages = (
            np.array([getattr(branch, name)[0] for branch in batch.branches]) for name in ("returns", "advantages")
        )
        return {
            **self._critic_metrics,
            **spread("critic/score", [episode.reward for episode in _episodes(batch)]),
            **spread("critic/values", values),
            **spread("critic/advantages", advantages),
            "critic/vf_explained_var": explained_variance(values, outcomes),
            "webrl/success_rate": float(np.mean([self._succeeded(episode) for episode in _episodes(batch)])),
            "webrl/fresh_steps": len(batch.branches),
            "webrl/replayed_steps": len(branches_of(self._replayed)),
        }

    def plan(self, batch: Batch, watch: Stopwatch) -> list[MiniBatch]:
        return self._mini_batches(batch, self.actor.global_batch_size)

    def update(self, batch: Batch, mini_batches: list[MiniBatch], watch: Stopwatch) -> dict[str, float]:
        metrics = super().update(batch, mini_batches, watch)
        self.replay.add([episode.turns for episode in _episodes(batch) if self._succeeded(episode)])
        self._trajectories, self._replayed = [], []
        return metrics | {"webrl/buffer_steps": self.replay.steps}

    def _succeeded(self, episode: Episode) -> bool:
        return episode.reward >= self.settings.success_threshold


def _episodes(batch: Batch) -> list[Episode]:
    return [episode for group in batch.groups for episode in group.episodes]
