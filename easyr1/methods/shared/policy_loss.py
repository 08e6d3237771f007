"""The actor's loss in policy-gradient methods."""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from easyr1.algorithms.losses import LossInputs, TokenLoss, make_loss, sampled_kl
from easyr1.config.schema import LOSSES, Config
from easyr1.learner.loss import ActorLoss, LossAndMetrics, MicroBatch
from easyr1.plugins import Script
from easyr1.records import TokenScores

Surrogate = Callable[[LossInputs], TokenLoss]


class PolicyLoss(ActorLoss):
    """surrogate x importance weight + kl_coef x KL - entropy_coef x entropy, averaged over the mini-batch.

    The surrogate is the one that `worker.actor.loss_type` names, unless the method brings its own. A response
    whose ratio to the engine is outside `ratio_mask_low` and `ratio_mask_high` loses that term, and keeps the others.
    """

    def __init__(self, config: Config, surrogate: Surrogate | None = None) -> None:
        self.config, self.algorithm, self.actor = config, config.algorithm, config.worker.actor
        self.own_surrogate = surrogate
        # The driver reads a user's file, since a worker's node may lack it. Only the workers import it.
        is_users = self.actor.loss_type not in LOSSES
        self.plugin = Script.read(self.actor.loss_type, "worker.actor.loss_type") if is_users else None
        self.has_kl_term = config.uses_kl and self.algorithm.use_kl_loss
        self.differentiates_entropy = bool(self.algorithm.entropy_coef)
        self.uses_full_kl = self.has_kl_term and self.algorithm.kl_penalty == "full"

    @property
    def vanishes_without_advantage(self) -> bool:
        """Whether a response with zero advantage adds nothing to the gradient. With a user's loss, it might."""
        return not (self.has_kl_term or self.algorithm.entropy_coef or self.plugin or self.own_surrogate)

    def set_up(self) -> None:
        self.surrogate = self.own_surrogate or make_loss(self.actor, self.plugin)

    def __call__(self, outputs: TokenScores[Tensor], micro_batch: MicroBatch) -> LossAndMetrics:
        algorithm, log_probs, lengths = self.algorithm, outputs.log_probs, micro_batch.lengths
        weights = micro_batch.loss_weights(self.actor, self.config.data.max_response_length)  # [tokens]

        old_log_probs, engine_gap = self.old_log_probs_and_gap(outputs, micro_batch)
        inputs = LossInputs(
            log_probs=log_probs,
            old_log_probs=old_log_probs,
            advantages=self.advantages(micro_batch, old_log_probs),
            sequence_index=micro_batch.tensor(np.repeat(np.arange(len(lengths)), lengths)),
            sequence_lengths=micro_batch.tensor(lengths),
        )
        surrogate = self.surrogate(inputs)
        token_losses = surrogate.loss
        if self.config.corrects_for_engine:  # truncated importance sampling, from the engine to the old policy
            token_losses = token_losses * engine_gap.exp().clamp(max=algorithm.importance_cap)
        metrics = micro_batch.token_means(surrogate.metrics | {"ppo_kl": old_log_probs - log_probs})
        if algorithm.ratio_mask_low or algorithm.ratio_mask_high:
            ratio = inputs.sequence_mean(engine_gap).exp()  # [tokens]: the geometric mean over each one's response
            masked = (ratio < (algorithm.ratio_mask_low or 0)) | (ratio > (algorithm.ratio_mask_high or math.inf))
            token_losses = token_losses.masked_fill(masked, 0)
            per_response = masked / inputs.sequence_lengths[inputs.sequence_index]
            metrics["masked_share"] = per_response.sum() / micro_batch.mini_batch.total_responses
        adjusted = self.adjusted(token_losses, inputs, outputs, micro_batch)
        metrics |= micro_batch.token_means(adjusted.metrics)
        loss = (weights * adjusted.loss).sum()
        metrics["pg_loss"] = loss

        if self.has_kl_term:
            if self.uses_full_kl:
                kl = outputs.full_kl
            else:
                ref_log_probs = micro_batch.per_token(lambda branch: branch.ref_log_probs)
                kl = sampled_kl(algorithm.kl_penalty, log_probs, ref_log_probs)
            metrics["kl_loss"] = (weights * kl).sum()
            loss = loss + algorithm.kl_coef * metrics["kl_loss"]
        if algorithm.entropy_coef:
            loss = loss - algorithm.entropy_coef * (weights * outputs.entropy).sum()
        return loss, metrics

    def adjusted(
        self, token_losses: Tensor, inputs: LossInputs, outputs: TokenScores[Tensor], micro_batch: MicroBatch
    ) -> TokenLoss:
        """A subclass may mask the surrogate here, or add to it."""
        return TokenLoss(token_losses)

    def advantages(self, micro_batch: MicroBatch, old_log_probs: Tensor) -> Tensor:
        """Each token's advantage [tokens]."""
        return micro_batch.per_token(lambda branch: branch.advantages)

    def old_log_probs_and_gap(self, outputs: TokenScores[Tensor], micro_batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """What the policy ratio divides by, and the log of the learner's ratio to the engine. Both are [tokens]."""
        from_engine = self.algorithm.old_log_probs == "engine"
        if micro_batch.branches[0].old_log_probs is not None and not from_engine:
            old_log_probs = micro_batch.per_token(lambda branch: branch.old_log_probs)
            return old_log_probs, micro_batch.per_token(lambda branch: branch.engine_gap)
        # The engine's log-probs are of what top-k and top-p keep, so the learner is compared on that distribution.
        log_probs, log_kept_mass = outputs.log_probs.detach(), outputs.log_kept_mass.detach()
        engine_log_probs = micro_batch.per_token(lambda branch: branch.engine_log_probs)
        gap = log_probs - log_kept_mass - engine_log_probs
        if micro_batch.branches[0].on_policy is not None:
            gap = gap * micro_batch.per_token(lambda branch: branch.on_policy)
        if from_engine:
            return engine_log_probs + log_kept_mass, gap
        return log_probs, gap  # the step's first update, whose weights are still the old ones
