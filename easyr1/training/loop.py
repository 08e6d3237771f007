"""The training loop."""

import math
import random
from dataclasses import dataclass

import numpy as np

from easyr1.cluster.workers import Workers
from easyr1.config.schema import Config
from easyr1.data.dataset import TaskSet
from easyr1.messages import UserError
from easyr1.methods.batch import Batch
from easyr1.methods.protocol import Method
from easyr1.records import Metrics
from easyr1.seeds import derive_seed
from easyr1.tracking.metrics import length_metrics
from easyr1.tracking.stopwatch import Stopwatch
from easyr1.tracking.tracker import Tracker
from easyr1.training.gap_guard import GapGuard, policy_drift
from easyr1.training.interrupts import Interrupts
from easyr1.training.progress import Progress
from easyr1.training.rollout.runner import RolloutRunner, naming_rows
from easyr1.training.rollout.sampler import GroupSource
from easyr1.training.step_metrics import policy_metrics, speed_metrics
from easyr1.training.validation import validate


@dataclass
class Loop:
    """The same for every method, engine and layout. `Run._build_loop` chooses its parts."""

    config: Config
    total_steps: int
    source: GroupSource
    method: Method
    workers: Workers
    rollouts: RolloutRunner
    validation_sets: dict[str, TaskSet]
    gap_guard: GapGuard
    progress: Progress
    tracker: Tracker
    interrupts: Interrupts
    watch: Stopwatch

    def run(self) -> None:
        with self.source.running(self.progress.step):
            self.validate_and_save(self.progress.step)  # before step 1, or what an interrupted run still owed
            for step in range(self.progress.step + 1, self.total_steps + 1):
                if self.progress.saver.has_stalled():
                    return
                self.interrupts.check()
                self.train(step)
                self.gap_guard.check()
                self.validate_and_save(step)

    def train(self, step: int) -> None:
        """One step: collect scored groups, let the method learn from them, and log."""
        _seed_global_generators(derive_seed(self.config.data.seed, step))
        with self.watch("step"):
            groups, metrics = self.source.collect(step, self.watch)
            batch = Batch(step, groups)
            with naming_rows([(group.task, group.prompt) for group in groups]):
                metrics |= self.method.prepare(batch)
                self.interrupts.check()  # the last chance: once the weights move, the step must finish
                metrics |= self.method.update(batch)
        metrics |= length_metrics(groups, self.config.data) | self.watch.take()
        metrics |= speed_metrics(self.config, batch, metrics, self.workers.usage())
        if self.config.needs.rollouts:
            metrics |= policy_metrics(self.config, batch)
            self.gap_guard.observe(metrics, lambda: policy_drift(self.workers, batch))
            self.rollouts.dump(step, "train", groups)
        self.tracker.log(step, metrics, groups)
        self.progress.finish(step)

    def validate_and_save(self, step: int) -> None:
        """Do each if it is due after this step."""
        trainer, progress, is_last = self.config.trainer, self.progress, step == self.total_steps
        scheduled = trainer.val_before_train if step == 0 else trainer.val_freq > 0 and step % trainer.val_freq == 0
        if self.validation_sets and (scheduled or is_last) and not progress.validated:
            self.validate(step)
        if reason := progress.why_save(is_last):
            with self.watch("save_checkpoint"):
                progress.save(reason)
            self.tracker.log(step, self.watch.take())

    def validate(self, step: int) -> None:
        with self.watch("validation"):
            metrics = self.source.on_current_weights(
                lambda: validate(self.config, self.validation_sets, self.rollouts, self.method, step)
            )
        self.tracker.log(step, metrics | self.watch.take())
        self.progress.saver.scores = {step: {name: value for name, value in metrics.items() if name.startswith("val/")}}
        self.progress.record_validation(self._score(metrics))

    def _score(self, metrics: Metrics) -> float | None:
        """The validation metric that picks the best checkpoint."""
        name = self.config.trainer.best_metric
        if name and name not in metrics:
            choices = ", ".join(key for key in metrics if key.startswith("val/"))
            raise UserError(f"trainer.best_metric: the validation gave no {name!r}. Choose one of {choices}.")
        score = metrics.get(self.config.best_metric)
        return score if score is not None and math.isfinite(score) else None


def _seed_global_generators(seed: int) -> None:
    """Seed Python's and numpy's generators. We draw nothing from them, but a user's estimator may, also on resume."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
