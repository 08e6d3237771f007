"""GRPO (DeepSeekMath, arXiv 2402.03300), and its relatives that need no critic, such as DAPO, RLOO and GSPO.

They differ in `algorithm.adv_estimator` and `worker.actor.loss_type`, whose formulas are in `easyr1/algorithms/`.
"""

from easyr1.config.schema import Config
from easyr1.learner.loss import Losses
from easyr1.methods.batch import Batch
from easyr1.methods.shared.policy_gradient import CriticFreeMethod
from easyr1.methods.shared.policy_loss import PolicyLoss
from easyr1.models.prompt_format import PromptFormat
from easyr1.records import Metrics


class Grpo(CriticFreeMethod):
    """The advantage of a response comes from its reward and those of the others in its group."""

    def __init__(self, config: Config, prompt_format: PromptFormat) -> None:
        super().__init__(config, prompt_format)
        self.policy_loss = PolicyLoss(config)
        self.losses = Losses(actor=self.policy_loss)

    def prepare(self, batch: Batch) -> Metrics:
        self.stages.compute_kl_inputs(batch)
        metrics = self.stages.assign_advantages(batch, self.estimator)
        batch.actor_mini_batches = self.stages.plan_mini_batches(batch, self.policy_loss.vanishes_without_advantage)
        return metrics
