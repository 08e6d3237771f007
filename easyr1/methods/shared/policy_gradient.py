"""The stages of a policy-gradient step. A method calls those that it needs, and puts its own between them."""

from collections.abc import Callable

import numpy as np
import torch

from easyr1.algorithms.advantages import Advantages, GroupRewards, TurnFacts, make_estimator
from easyr1.algorithms.losses import KlController, sampled_kl
from easyr1.checkpoint.state import (
    MethodState,
    new_method_state,
)
from easyr1.cluster.workers import Workers
from easyr1.config.schema import Config
from easyr1.messages import warn_once
from easyr1.methods.batch import Batch
from easyr1.methods.protocol import Method
from easyr1.methods.shared.updater import Updater
from easyr1.models.prompt_format import PromptFormat
from easyr1.records import Branch, Group, Metrics, MiniBatch, Trunk, branches_of
from easyr1.tracking.metrics import spread
from easyr1.tracking.stopwatch import Stopwatch


class PolicyGradient:
    """In their usual order: `compute_kl_inputs`, `assign_advantages`, `plan_mini_batches` and `update_actor`."""

    def __init__(self, workers: Workers, total_steps: int, watch: Stopwatch) -> None:
        self.workers, self.watch = workers, watch
        self.config, self.algorithm = workers.config, workers.config.algorithm
        self.actor = Updater("actor", workers, total_steps, watch)
        self.kl = KlController(self.algorithm)
        self.kl_in_loss = self.config.uses_kl and self.algorithm.use_kl_loss
        self.kl_in_reward = self.config.uses_kl and not self.algorithm.use_kl_loss
        self.old_from_engine = self.algorithm.old_log_probs == "engine"
        # The engine's log-probs can also stand in for the actor's in the KL penalty, if they are of the same kind.
        rollout = self.config.worker.rollout
        truncates = rollout.top_k > 0 or rollout.top_p < 1
        self.kl_from_engine = self.old_from_engine and not truncates and self.algorithm.kl_penalty != "full"

    def compute_kl_inputs(self, batch: Batch, trunks: list[Trunk] | None = None) -> None:
        """Run the passes that the KL term needs, for these trunks or for all.

        They are the reference's, and for a penalty in the reward the actor's too.
        """
        trunks = trunks or batch.trunks
        if self.config.uses_kl and self.algorithm.kl_penalty != "full":  # the full KL comes with the actor's pass
            with self.watch("ref"):
                scores = self.workers.compute_log_probs(trunks, "reference")
                for branch, reference in zip(branches_of(trunks), scores, strict=True):
                    branch.ref_log_probs = reference.log_probs
        if self.kl_in_reward and not self.kl_from_engine:
            self.compute_old_log_probs(batch, trunks)

    def compute_old_log_probs(self, batch: Batch, trunks: list[Trunk]) -> None:
        """Score these trunks under the actor as it is before the step's updates, unless that has been done."""
        missing = [trunk for trunk in trunks if trunk.branches[0].old_log_probs is None]
        if missing:
            with self.watch("old"):
                batch.record_old_log_probs(missing, self.workers.compute_log_probs(missing, "actor"))

    def assign_advantages(self, batch: Batch, estimate: Callable[[list[GroupRewards]], Advantages]) -> Metrics:
        """Turn scores into token rewards, less any KL penalty, and give every branch the advantages of `estimate`."""
        with self.watch("adv"):
            penalties, metrics = self._kl_penalties(batch)
            rewards = [_token_rewards(batch, group, penalties) for group in batch.groups]
            advantages = [values for group in estimate(rewards) for values in group]  # [episode][tokens]
            for episode, values in zip(batch.episodes, advantages, strict=True):
                episode.advantage = float(values.mean())
                for branch, part in batch.split_by_turn(episode, values):
                    branch.advantages = part
            per_token = np.concatenate(advantages)
            return {
                **metrics,
                **spread("critic/score", [episode.reward for episode in batch.episodes]),
                **spread("critic/rewards", np.concatenate([group.rewards for group in rewards])),
                **spread("critic/advantages", per_token),
                **spread("critic/returns", per_token),  # without a critic they are the same
            }

    def _kl_penalties(self, batch: Batch) -> tuple[dict[Branch, np.ndarray], Metrics]:
        """What to subtract from each token's reward: float64 [tokens] per branch. It also adapts the KL's weight."""
        if not self.kl_in_reward:
            return {branch: np.zeros(len(branch.ids)) for branch in batch.branches}, {}
        divergences = {branch: self._kl_of(branch) for branch in batch.branches}
        penalties = {branch: self.kl.coef * kl for branch, kl in divergences.items()}
        mean_kl = float(np.mean([kl.mean() for kl in divergences.values()]))
        metrics = {"actor/kl_penalty": mean_kl, "actor/kl_coef": self.kl.coef}
        self.kl.update(mean_kl, len(divergences))
        return penalties, metrics

    def _kl_of(self, branch: Branch) -> np.ndarray:
        if self.algorithm.kl_penalty == "full":
            return np.asarray(branch.full_kl, np.float64)
        old_log_probs = torch.tensor(
            branch.engine_log_probs if self.kl_from_engine else branch.old_log_probs, dtype=torch.float64
        )
        ref_log_probs = torch.tensor(branch.ref_log_probs, dtype=torch.float64)
        return sampled_kl(self.algorithm.kl_penalty, old_log_probs, ref_log_probs).numpy()

    def plan_mini_batches(self, batch: Batch, skip_zero_advantage: bool) -> list[MiniBatch]:
        """Cut the actor's mini-batches, and compute the old log-probs of all but the first.

        The first needs no pass for them, since its update starts from those very weights. With
        `algorithm.old_log_probs=engine` none does.
        """
        size = self.config.worker.actor.global_batch_size
        mini_batches = batch.mini_batches(size, skip_zero_advantage, self.algorithm.mask_truncated)
        if not mini_batches:  # every response was cut off, and the gap guard still needs some log-probs
            warn_once(
                "A step has made no update, since all its responses were cut off and algorithm.mask_truncated leaves "
                "those out. Raise data.max_response_length."
            )
            self.compute_old_log_probs(batch, batch.trunks[:1])
            return []
        later = [trunk for mini_batch in mini_batches[1:] for trunk in mini_batch.trunks]
        if not self.old_from_engine:
            self.compute_old_log_probs(batch, later)
        elif not mini_batches[0].trunks:  # the gap guard needs some log-probs from before the weights move
            self.compute_old_log_probs(batch, later[:1])
        return mini_batches

    def update_actor(self, batch: Batch) -> Metrics:
        metrics = self.actor.run(batch, batch.actor_mini_batches)
        if self.kl_in_loss:
            metrics["actor/kl_coef"] = self.algorithm.kl_coef
        return metrics

    def state_dict(self) -> MethodState:
        return new_method_state() | {"kl": self.kl.state_dict(), "skips": self.actor.skips}

    def load_state_dict(self, state: MethodState) -> None:
        self.kl.load_state_dict(state["kl"])
        self.actor.skips = state["skips"]


def _token_rewards(batch: Batch, group: Group, penalties: dict[Branch, np.ndarray]) -> GroupRewards:
    """A group as an estimator takes it. An episode is one response there: its turns' tokens, end to end."""
    token_rewards = []
    for episode in group.episodes:
        rewards = -np.concatenate([penalties[branch] for branch in batch.branches_in(episode)])
        rewards[-1] += episode.reward if episode.normalized_reward is None else episode.normalized_reward
        token_rewards.append(rewards)
    has_video = any(medium.shape.kind == "video" for medium in group.task.media)
    turns = [[TurnFacts(len(turn.ids), turn.valid) for turn in episode.turns] for episode in group.episodes]
    return GroupRewards(token_rewards, group.task.columns, has_video, group.greedy_reward, turns)


class CriticFreeMethod(Method):
    """What the methods share whose advantages come from `algorithm.adv_estimator`. Each has its own `prepare`."""

    def __init__(self, config: Config, prompt_format: PromptFormat) -> None:
        self.config = config
        self.estimator = make_estimator(config.algorithm)  # a user's is imported now, so that its errors show early

    def start(self, workers: Workers, total_steps: int, watch: Stopwatch) -> None:
        self.workers, self.watch = workers, watch
        self.stages = PolicyGradient(workers, total_steps, watch)
        self.estimator = make_estimator(self.config.algorithm)  # afresh, since a restart must forget its state

    def update(self, batch: Batch) -> Metrics:
        return self.stages.update_actor(batch)

    def state_dict(self) -> MethodState:
        return self.stages.state_dict() | {"estimator": self.estimator.state_dict()}

    def load_state_dict(self, state: MethodState) -> None:
        self.stages.load_state_dict(state)
        self.estimator.load_state_dict(state["estimator"])
