"""One step of the loop is one of WebRL's phases: the critic learns who succeeds, and then the actor follows it."""

import copy
import random
from functools import partial
from pathlib import Path

import numpy as np

from easyr1.algorithms.values import explained_variance
from easyr1.checkpoint.state import (
    MethodState,
)
from easyr1.cluster.workers import Workers
from easyr1.config.schema import Config
from easyr1.learner.loss import Losses
from easyr1.methods.batch import Batch, select_branches
from easyr1.methods.protocol import FileWriter, Method
from easyr1.methods.shared.critic import compute_values, require_same_prompts
from easyr1.methods.shared.policy_gradient import PolicyGradient
from easyr1.methods.shared.policy_loss import PolicyLoss
from easyr1.methods.shared.updater import Updater
from easyr1.methods.webrl.curriculum import PROPOSER_KEY, FailureCurriculum
from easyr1.methods.webrl.formulas import (
    SuccessLoss,
    regression_loss,
    step_advantages,
    success_probability,
    worth_replaying,
)
from easyr1.methods.webrl.replay import ReplayBuffer
from easyr1.models.prompt_format import PromptFormat
from easyr1.plugins import Script
from easyr1.records import Episode, Metrics, MiniBatch, Trunk, branches_of
from easyr1.seeds import derive_seed
from easyr1.tracking.metrics import spread
from easyr1.tracking.stopwatch import Stopwatch

_MIN_SCORED_AT_ONCE = 64  # trajectories of the buffer in one pass


class WebRl(Method):
    def __init__(self, config: Config, prompt_format: PromptFormat) -> None:
        self.config, self.settings, self.format = config, config.algorithm.webrl, prompt_format
        actor_loss = PolicyLoss(config, surrogate=partial(regression_loss, beta=self.settings.beta))
        self.losses = Losses(actor=actor_loss)
        self.initial_replay, self.proposer = ReplayBuffer(config, prompt_format), None
        if config.trainer.val_only:
            return
        require_same_prompts(config, prompt_format)
        self.losses = Losses(actor=actor_loss, critic=SuccessLoss())
        self.initial_replay.add_files(self.settings.replay_files)
        if self.settings.proposer:
            self.proposer = Script.read(self.settings.proposer, PROPOSER_KEY).load()

    def start(self, workers: Workers, total_steps: int, watch: Stopwatch) -> None:
        self.workers, self.watch = workers, watch
        self.stages = PolicyGradient(workers, total_steps, watch)
        self.critic = Updater("critic", workers, total_steps, watch)
        self.replay = copy.copy(self.initial_replay)
        if self.proposer:
            self.curriculum = FailureCurriculum(workers, self.format, self.proposer)
        # What a phase replays: whole trajectories, since an action's advantage needs the next one's value, and the
        # actions in them that are trained on.
        self._trajectories: list[Batch] = []
        self._replayed: list[Trunk] = []

    def prepare(self, batch: Batch) -> Metrics:
        """Compute the old log-probs, which are this phase's reference, and choose what to replay."""
        self.stages.compute_old_log_probs(batch, batch.trunks)
        self._choose_replay(batch)
        for part in [batch, *self._trajectories]:
            for episode in part.episodes:
                for branch in part.branches_in(episode):
                    branch.returns = np.full(len(branch.ids), self._succeeded(episode), np.float32)
        return {
            **spread("critic/score", [episode.reward for episode in batch.episodes]),
            "webrl/success_rate": float(np.mean([self._succeeded(episode) for episode in batch.episodes])),
            "webrl/fresh_steps": len(batch.branches),
            "webrl/replayed_steps": len(branches_of(self._replayed)),
        }

    def update(self, batch: Batch) -> Metrics:
        """Train the critic, take the advantages from the trained critic, and train the actor."""
        worker = self.config.worker
        metrics = self.critic.run(batch, self._with_replay(batch, worker.critic.global_batch_size))
        with self.watch("values"):
            compute_values(self.workers, [trunk for part in [batch, *self._trajectories] for trunk in part.trunks])
        with self.watch("adv"):
            metrics |= self._assign_advantages(batch)
        batch.actor_mini_batches = self._with_replay(batch, worker.actor.global_batch_size)
        metrics |= self.stages.update_actor(batch)

        self.replay.add([episode.turns for episode in batch.episodes if self._succeeded(episode)])
        self._trajectories, self._replayed = [], []
        return metrics | {"webrl/buffer_steps": self.replay.steps}

    def _choose_replay(self, batch: Batch) -> None:
        """Score the buffer in random order until there is enough, so a large one costs no more than a small one."""
        settings, groups = self.settings, self.replay.groups()
        random.Random(derive_seed(self.config.data.seed, "replay", batch.step)).shuffle(groups)
        room = int(settings.replay_ratio * len(batch.branches))
        at_once = max(_MIN_SCORED_AT_ONCE, len(batch.groups))
        self._trajectories, self._replayed = [], []
        for start in range(0, len(groups), at_once):
            if not room:
                break
            candidates = [Batch(batch.step, [group]) for group in groups[start : start + at_once]]
            self.stages.compute_old_log_probs(candidates[0], [trunk for part in candidates for trunk in part.trunks])
            for trajectory in candidates:
                chosen = [
                    branch
                    for branch in trajectory.branches
                    if worth_replaying(np.asarray(branch.old_log_probs), settings.replay_low, settings.replay_high)
                ][:room]
                if chosen:
                    self._trajectories.append(trajectory)
                    self._replayed += select_branches(trajectory.trunks, chosen.__contains__)
                    room -= len(chosen)

    def _with_replay(self, batch: Batch, groups_per_update: int) -> list[MiniBatch]:
        """The fresh groups' mini-batches, with the replayed actions spread evenly over them."""
        fresh = batch.mini_batches(groups_per_update)
        return [MiniBatch.of(part.trunks + self._replayed[index :: len(fresh)]) for index, part in enumerate(fresh)]

    def _assign_advantages(self, batch: Batch) -> Metrics:
        for part in [batch, *self._trajectories]:
            for episode in part.episodes:
                branches = part.branches_in(episode)
                values = np.array([success_probability(branch) for branch in branches])
                advantages = step_advantages(values, self._succeeded(episode), self.settings.lam)
                episode.advantage = float(advantages.mean())
                for branch, advantage in zip(branches, advantages, strict=True):
                    branch.advantages = np.full(len(branch.ids), advantage, np.float32)
        # The metrics are of the fresh actions alone.
        values = np.array([success_probability(branch) for branch in batch.branches])
        outcomes = np.array([np.asarray(branch.returns)[0] for branch in batch.branches])
        return {
            **spread("critic/values", values),
            **spread("critic/advantages", [np.asarray(branch.advantages)[0] for branch in batch.branches]),
            "critic/vf_explained_var": explained_variance(values, outcomes),
        }

    def _succeeded(self, episode: Episode) -> bool:
        return episode.reward >= self.settings.success_threshold

    def state_dict(self) -> MethodState:
        return self.stages.state_dict() | {"critic_skips": self.critic.skips}

    def load_state_dict(self, state: MethodState) -> None:
        self.stages.load_state_dict(state)
        self.critic.skips = state["critic_skips"]

    def file_writers(self) -> list[FileWriter]:
        return [self.replay.writer()]

    def read_files(self, checkpoint: Path) -> dict[str, bool]:
        if self.config.trainer.val_only:  # it has no use for the buffer, which may be large
            return {}
        return {"replay buffer": self.replay.read(checkpoint)}
