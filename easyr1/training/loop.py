"""The training loop."""

import random
from dataclasses import dataclass

import numpy as np

from easyr1.config.schema import Config
from easyr1.data.dataset import TaskSet
from easyr1.training.batch import Batch
from easyr1.training.gap_guard import GapGuard
from easyr1.training.grpo import Grpo
from easyr1.training.progress import Progress
from easyr1.training.rollouts import Rollouts, derive_seed, naming_rows
from easyr1.training.sampler import Source
from easyr1.training.step_metrics import policy_metrics, speed_metrics
from easyr1.training.stopwatch import Stopwatch
from easyr1.training.validation import validate


@dataclass
class Loop:
    config: Config
    total_steps: int
    source: Source
    method: Grpo
    guard: GapGuard
    rollouts: Rollouts
    validation_sets: dict[str, TaskSet]
    progress: Progress

    def __post_init__(self) -> None:
        self.tracker, self.interrupts = self.rollouts.tracker, self.rollouts.interrupts
        self.watch = Stopwatch(self.tracker.progress)

    def run(self) -> None:
        with self.source.running(self.progress.step):
            self.validate_and_save(self.progress.step)  # before step 1, or what an interrupted run still owed
            for step in range(self.progress.step + 1, self.total_steps + 1):
                self.interrupts.check()
                self.train(step)
                self.guard.check()
                self.validate_and_save(step)

    def train(self, step: int) -> None:
        config, method, watch = self.config, self.method, self.watch
        _seed_global_generators(derive_seed(config.data.seed, step))
        with watch("step"):
            groups, metrics = self.source.collect(step, watch)
            batch = Batch(step, groups)
            with naming_rows([(group.task, group.prompt) for group in groups]):
                method.evaluate(batch, watch)
                with watch("adv"):
                    metrics |= method.assign_advantages(batch)
                mini_batches = method.plan(batch, watch)
                if not self.progress.weights_have_moved:  # WebRL has trained its critic by now
                    self.interrupts.check()  # the last chance: from here on the step must finish
                metrics |= method.update(batch, mini_batches, watch)
        metrics |= policy_metrics(config, batch) | watch.take()
        metrics |= speed_metrics(config, batch, metrics, self.rollouts.workers.usage())
        self.guard.observe(metrics, lambda: method.drift(batch))
        self.rollouts.dump(step, "train", groups)
        self.tracker.log(step, metrics, groups)
        self.progress.finish(step)

    def validate_and_save(self, step: int) -> None:
        trainer, progress, last = self.config.trainer, self.progress, step == self.total_steps
        scheduled = trainer.val_before_train if step == 0 else trainer.val_freq > 0 and step % trainer.val_freq == 0
        if self.validation_sets and (scheduled or last) and not progress.validated:
            self.validate(step)
        if progress.save_is_due(last):
            with self.watch("save_checkpoint"):
                progress.save()
            self.tracker.log(step, self.watch.take())

    def validate(self, step: int) -> None:
        with self.watch("validation"):
            metrics = self.source.on_current_weights(
                lambda: validate(self.config, self.validation_sets, self.rollouts, step)
            )
        self.tracker.log(step, metrics | self.watch.take())
        self.progress.record_validation(metrics.get("val/reward_score"))


def _seed_global_generators(seed: int) -> None:
    """easyr1 draws nothing from them, but a user's estimator may, and a resumed run must repeat it."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
