"""On-policy distillation (Agarwal et al., 2023, arXiv 2306.13649; Lu et al., "On-Policy Distillation", 2025).

The student samples, and a frozen teacher scores the same tokens. A token's advantage is

    log teacher(token) - log student(token)

Its negative is a one-sample estimate of the reverse KL at that position, and the policy gradient with this advantage
is, in expectation, that KL's gradient.
"""

import numpy as np
from torch import Tensor

from easyr1.config.schema import Config
from easyr1.engines.registry import load_prompt_format
from easyr1.learner.loss import LossAndMetrics, Losses, MicroBatch
from easyr1.learner.spec import learner_specs
from easyr1.messages import UserError
from easyr1.methods.batch import Batch
from easyr1.methods.shared.policy_gradient import CriticFreeMethod
from easyr1.methods.shared.policy_loss import PolicyLoss
from easyr1.models.prompt_format import PromptFormat
from easyr1.models.registry import why_no_sharing
from easyr1.records import Group, Metrics, TokenScores, branches_of


class DistillationLoss(PolicyLoss):
    """The policy loss, with the teacher's advantage. It is made here, since the first update has no earlier pass."""

    def __call__(self, outputs: TokenScores[Tensor], micro_batch: MicroBatch) -> LossAndMetrics:
        loss, metrics = super().__call__(outputs, micro_batch)
        old_log_probs, _ = self.old_log_probs_and_gap(outputs, micro_batch)
        return loss, metrics | micro_batch.token_means({"teacher_kl": _reverse_kl(micro_batch, old_log_probs)})

    def advantages(self, micro_batch: MicroBatch, old_log_probs: Tensor) -> Tensor:
        advantages = -_reverse_kl(micro_batch, old_log_probs)
        if reward_coef := self.algorithm.distill.reward_coef:
            return advantages + reward_coef * super().advantages(micro_batch, old_log_probs)
        return advantages


def _reverse_kl(micro_batch: MicroBatch, old_log_probs: Tensor) -> Tensor:
    return old_log_probs - micro_batch.per_token(lambda branch: branch.teacher_log_probs)


class OnPolicyDistillation(CriticFreeMethod):
    def __init__(self, config: Config, prompt_format: PromptFormat) -> None:
        super().__init__(config, prompt_format)
        _require_same_tokens(config, prompt_format)
        self.losses = Losses(actor=DistillationLoss(config))

    def prepare(self, batch: Batch) -> Metrics:
        with self.watch("teacher"):
            scores = self.workers.compute_log_probs(batch.trunks, "teacher")
        for branch, teacher in zip(branches_of(batch.trunks), scores, strict=True):
            branch.teacher_log_probs = teacher.log_probs
        self.stages.compute_kl_inputs(batch)
        metrics = self.stages.assign_advantages(batch, self.estimator) if self.config.needs.reward else {}
        batch.actor_mini_batches = self.stages.plan_mini_batches(batch, skip_zero_advantage=False)
        return metrics

    def held_out(self, groups: list[Group]) -> dict[str, np.ndarray]:
        trunks = Batch(0, groups).trunks
        student = [scores.log_probs for scores in self.workers.compute_log_probs(trunks, "actor")]
        teacher = [scores.log_probs for scores in self.workers.compute_log_probs(trunks, "teacher")]
        return {"teacher_kl": np.concatenate(student) - np.concatenate(teacher)}


def _require_same_tokens(config: Config, actor_format: PromptFormat) -> None:
    """Refuse a teacher that would tokenize otherwise. It is given the actor's very tokens, positions and pixels."""
    model = learner_specs(config)["teacher"].settings.model
    path = model.model_path
    try:
        teacher_format = load_prompt_format(config, actor_format.processor.chat_template, model)
    except UserError as error:
        raise UserError(str(error).replace("worker.actor.model.", "worker.teacher.")) from None
    ours, theirs = actor_format.tokenizer.get_vocab(), teacher_format.tokenizer.get_vocab()
    if differing := sorted(token for token in ours.keys() | theirs.keys() if ours.get(token) != theirs.get(token)):
        raise UserError(
            f"worker.teacher.model_path: {path} has another tokenizer than the actor. {len(differing):,} tokens "
            f"differ, such as {differing[0]!r}. Choose a teacher of the actor's family."
        )
    if teacher_format.tokenization() != actor_format.tokenization():
        raise UserError(
            f"worker.teacher.model_path: {path} has the actor's tokenizer, but does not turn media into the same "
            "tokens. Choose a teacher of the actor's family."
        )
    if config.worker.actor.ulysses_size > 1 and (reason := why_no_sharing(teacher_format.model_config)):
        raise UserError(f"worker.actor.ulysses_size: the teacher cannot be packed, since {reason}. Set it to 1.")
