"""A step's optimizer updates of one model, and what they report."""

import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from easyr1.algorithms.schedule import learning_rate
from easyr1.cluster.workers import Workers
from easyr1.config.schema import Config, TrainedModelConfig
from easyr1.learner.learner import BranchScores, Trained
from easyr1.messages import UserError, log
from easyr1.records import Trunk
from easyr1.training.batch import MiniBatch
from easyr1.training.stopwatch import Stopwatch

MOST_SKIPS_IN_A_ROW = 3


class Updater:
    def __init__(self, config: Config, workers: Workers, role: Trained, total_steps: int) -> None:
        self.config, self.workers, self.role, self.total_steps = config, workers, role, total_steps
        self.settings: TrainedModelConfig = getattr(config.worker, role)
        self.skips = 0  # in a row

    def run(
        self,
        step: int,
        mini_batches: list[MiniBatch],
        watch: Stopwatch,
        after_each: Callable[[list[Trunk], BranchScores], None] = lambda *_: None,
    ) -> dict[str, float]:
        """`after_each` gets a mini-batch's scores from just before its update."""
        role, epochs = self.role, self.settings.ppo_epochs
        lr = learning_rate(self.settings.optim, step, self.total_steps)
        sums: dict[str, float] = defaultdict(float)
        norms, packed_tokens, flops = [], 0, 0.0
        with watch(f"update_{role}"):
            for number, each in enumerate(mini_batches * epochs, 1):
                profile, last = step in self.config.trainer.profile_steps, number == epochs * len(mini_batches)
                result = self.workers.update(each.trunks, each.totals, role, lr, profile, ends_step=last)
                after_each(each.trunks, result.scores)
                packed_tokens, flops = packed_tokens + result.packed_tokens, flops + result.flops
                if self._was_applied(result.grad_norm):
                    norms.append(result.grad_norm)
                    for name, value in result.metrics.items():
                        sums[name if "/" in name else f"{role}/{name}"] += value
        unshared = epochs * sum(trunk.unshared_tokens for each in mini_batches for trunk in each.trunks)
        whose = "" if role == "actor" else f"{role}_"
        return {
            **{name: total / len(norms) for name, total in sums.items()},
            **({f"{role}/grad_norm": float(np.mean(norms))} if norms else {}),
            f"{role}/lr": lr,
            f"{role}/skipped_updates": epochs * len(mini_batches) - len(norms),
            f"perf/{whose}compiled_layers": result.compiled_layers,
            f"perf/{whose}checkpointed_layers": result.checkpointed_layers,
            "perf/shared_token_share": 1 - packed_tokens / unshared,
            f"perf/tflops_{role}": flops / watch.seconds[f"update_{role}"] / self.config.learner_ranks / 1e12,
        }

    def _was_applied(self, grad_norm: float) -> bool:
        self.skips = 0 if math.isfinite(grad_norm) else self.skips + 1
        if self.skips >= MOST_SKIPS_IN_A_ROW:
            raise UserError(
                f"The gradient was not finite in {self.skips} updates in a row. None was applied. Lower "
                f"worker.{self.role}.optim.lr, avoid fp16, and check any custom loss or estimator."
            )
        if self.skips:
            log.warning("The gradient is not finite, so this update is skipped.")
        return not self.skips
