"""PPO (arXiv 1707.06347): advantages by GAE from a critic, which trains beside the actor."""

from functools import partial

import numpy as np
from torch import Tensor

from easyr1.algorithms.advantages import Advantages, GroupRewards, whiten
from easyr1.algorithms.values import clipped_value_loss, explained_variance, gae
from easyr1.checkpoint.state import MethodState
from easyr1.cluster.workers import Workers
from easyr1.config.schema import Config
from easyr1.learner.loss import CriticLoss, LossAndMetrics, Losses, MicroBatch
from easyr1.methods.batch import Batch
from easyr1.methods.protocol import Method
from easyr1.methods.shared.critic import compute_values, require_same_prompts
from easyr1.methods.shared.policy_gradient import PolicyGradient
from easyr1.methods.shared.policy_loss import PolicyLoss
from easyr1.methods.shared.updater import Updater
from easyr1.models.prompt_format import PromptFormat
from easyr1.records import Metrics
from easyr1.tracking.metrics import spread
from easyr1.tracking.stopwatch import Stopwatch


class ValueLoss(CriticLoss):
    """The clipped squared error between each token's value and its return."""

    def __init__(self, config: Config) -> None:
        self.critic, self.max_response_length = config.worker.critic, config.data.max_response_length

    def __call__(self, outputs: Tensor, micro_batch: MicroBatch) -> LossAndMetrics:
        old_values = micro_batch.per_token(lambda branch: branch.values)
        returns = micro_batch.per_token(lambda branch: branch.returns)
        errors = clipped_value_loss(outputs, old_values, returns, self.critic.cliprange_value)
        loss = (micro_batch.loss_weights(self.critic, self.max_response_length) * errors.loss).sum()
        return loss, {"vf_loss": loss, **micro_batch.token_means(errors.metrics)}


class Ppo(Method):
    def __init__(self, config: Config, prompt_format: PromptFormat) -> None:
        self.config, self.policy_loss = config, PolicyLoss(config)
        self.losses = Losses(actor=self.policy_loss)
        if config.needs.critic:  # a run that only validates loads none
            require_same_prompts(config, prompt_format)
            self.losses = Losses(actor=self.policy_loss, critic=ValueLoss(config))

    def start(self, workers: Workers, total_steps: int, watch: Stopwatch) -> None:
        self.workers, self.watch = workers, watch
        self.stages = PolicyGradient(workers, total_steps, watch)
        self.critic = Updater("critic", workers, total_steps, watch)

    def prepare(self, batch: Batch) -> Metrics:
        self.stages.compute_kl_inputs(batch)
        with self.watch("values"):
            compute_values(self.workers, batch.trunks)
        metrics = self.stages.assign_advantages(batch, partial(self._whitened_gae, batch))
        if batch.step >= self.config.trainer.critic_warmup:
            batch.actor_mini_batches = self.stages.plan_mini_batches(batch, self.policy_loss.vanishes_without_advantage)
        else:  # only the critic trains, but the gap guard needs some of the actor's log-probs
            self.stages.compute_old_log_probs(batch, batch.trunks[:1])

        values = np.concatenate([np.asarray(branch.values) for branch in batch.branches])
        returns = np.concatenate([np.asarray(branch.returns) for branch in batch.branches])
        metrics["critic/vf_explained_var"] = explained_variance(values, returns)
        return metrics | spread("critic/values", values) | spread("critic/returns", returns)

    def _whitened_gae(self, batch: Batch, rewards: list[GroupRewards]) -> Advantages:
        """The step's advantages. It also gives each branch its returns, which come from before the whitening."""
        gamma, lam = self.config.algorithm.gamma, self.config.algorithm.lam
        advantages: Advantages = []
        for group, group_rewards in zip(batch.groups, rewards, strict=True):
            advantages.append([])
            for episode, token_rewards in zip(group.episodes, group_rewards.token_rewards, strict=True):
                values = np.concatenate([np.asarray(branch.values) for branch in batch.branches_in(episode)])
                raw = gae(token_rewards, values, gamma, lam)
                advantages[-1].append(raw)
                for branch, returns in batch.split_by_turn(episode, (raw + values).astype(np.float32)):
                    branch.returns = returns
        return whiten(advantages)

    def update(self, batch: Batch) -> Metrics:
        metrics = self.critic.run(batch, batch.mini_batches(self.config.worker.critic.global_batch_size))
        if batch.actor_mini_batches:
            metrics |= self.stages.update_actor(batch)
        return metrics

    def state_dict(self) -> MethodState:
        return self.stages.state_dict() | {"critic_skips": self.critic.skips}

    def load_state_dict(self, state: MethodState) -> None:
        self.stages.load_state_dict(state)
        self.critic.skips = state["critic_skips"]
