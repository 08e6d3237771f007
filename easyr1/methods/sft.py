"""Supervised fine-tuning: cross-entropy on the responses that the rows hold."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from torch import Tensor

from easyr1.checkpoint.state import MethodState, new_method_state
from easyr1.cluster.workers import Workers
from easyr1.config.schema import Config
from easyr1.learner.loss import ActorLoss, LossAndMetrics, Losses, MicroBatch
from easyr1.methods.batch import Batch
from easyr1.methods.protocol import Method
from easyr1.methods.shared.updater import Updater
from easyr1.models.prompt_format import PromptFormat
from easyr1.records import Group, Metrics, MiniBatch, TokenScores, Trunk, branches_of
from easyr1.tracking.stopwatch import Stopwatch


class CrossEntropy(ActorLoss):
    scores_raw_logits = True

    def __init__(self, config: Config) -> None:
        self.actor, self.max_response_length = config.worker.actor, config.data.max_response_length

    def __call__(self, outputs: TokenScores[Tensor], micro_batch: MicroBatch) -> LossAndMetrics:
        weights = micro_batch.loss_weights(self.actor, self.max_response_length)  # [tokens]
        return -(weights * outputs.log_probs).sum(), {}


class Sft(Method):
    def __init__(self, config: Config, prompt_format: PromptFormat) -> None:
        self.config, self.losses = config, Losses(actor=CrossEntropy(config))

    def start(self, workers: Workers, total_steps: int, watch: Stopwatch) -> None:
        self.workers, self.actor = workers, Updater("actor", workers, total_steps, watch)

    def prepare(self, batch: Batch) -> Metrics:
        mini_batches = batch.mini_batches(self.config.worker.actor.global_batch_size)
        batch.actor_mini_batches = [_sharing_equal_prompts(mini_batch) for mini_batch in mini_batches]
        return {}

    def update(self, batch: Batch) -> Metrics:
        """`actor/sft_loss` is the mean over the step's tokens, each from just before the update that first used it."""
        metrics = self.actor.run(batch, batch.actor_mini_batches)
        dataset_of = {
            branch: group.task.dataset
            for group, trunks in zip(batch.groups, batch.trunks_by_group, strict=True)
            for branch in branches_of(trunks)
        }
        log_probs = defaultdict(list)
        for mini_batch, result in zip(batch.actor_mini_batches, self.actor.results, strict=False):
            for branch, scores in zip(branches_of(mini_batch.trunks), result.outputs, strict=True):
                log_probs["actor/sft_loss"].append(scores.log_probs)
                if dataset_of[branch]:
                    log_probs[f"actor/{dataset_of[branch]}/sft_loss"].append(scores.log_probs)
        return metrics | {name: -float(np.concatenate(parts).mean()) for name, parts in log_probs.items()}

    def held_out(self, groups: list[Group]) -> dict[str, np.ndarray]:
        scores = self.workers.compute_log_probs(Batch(0, groups).trunks, "actor")
        return {"sft_loss": -np.concatenate([branch_scores.log_probs for branch_scores in scores])}

    def state_dict(self) -> MethodState:
        return new_method_state() | {"skips": self.actor.skips}

    def load_state_dict(self, state: MethodState) -> None:
        self.actor.skips = state["skips"]


def _sharing_equal_prompts(mini_batch: MiniBatch) -> MiniBatch:
    """The mini-batch with one trunk for each distinct prompt, which several rows may have."""
    trunks: dict[object, Trunk] = {}
    for trunk in mini_batch.trunks:
        trunks.setdefault(trunk.prompt.content, Trunk(trunk.prompt, [])).branches.extend(trunk.branches)
    return replace(mini_batch, trunks=list(trunks.values()))
