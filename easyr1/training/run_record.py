"""What a run is, by its model, data and settings, and whether it may resume from a checkpoint."""

from pathlib import Path

import numpy as np

from easyr1.checkpoint.description import model_fingerprint
from easyr1.checkpoint.state import TrainerState
from easyr1.config.schema import Config
from easyr1.data.dataset import Datasets
from easyr1.messages import UserError
from easyr1.models.prompt_format import PromptFormat
from easyr1.models.source import hub_commits, local_folder
from easyr1.training import resuming
from easyr1.training.resuming import Start
from easyr1.training.settings import settings_of


def require_one_batch(config: Config, rows: int) -> None:
    data = config.data
    if rows < data.rollout_batch_size:
        raise UserError(
            f"data.rollout_batch_size is {data.rollout_batch_size}, but only {rows} training rows are usable. Lower "
            "it, and worker.actor.global_batch_size with it."
        )


def count_steps(config: Config, rows: int) -> int:
    """The length of a run on this many training rows."""
    require_one_batch(config, rows)
    data = config.data
    whole_rounds = rows - rows % (data.mini_rollout_batch_size or 1)
    return config.trainer.max_steps or config.trainer.total_epochs * max(1, whole_rounds // data.rollout_batch_size)


class RunRecord:
    """What every checkpoint says about the run that wrote it."""

    def __init__(self, config: Config, prompt_format: PromptFormat, datasets: Datasets, start: Start | None) -> None:
        """Raises if the run cannot resume from `start`."""
        self.config, self.sets = config, datasets.by_name
        if start:
            resuming.restore_data_order(start, datasets)
        self.fingerprints = {"model": model_fingerprint(local_folder(config.worker.actor.model.model_path))}
        self.total_steps = 0
        if not config.trainer.val_only:
            self.fingerprints["data"] = datasets.train.fingerprint
            self.total_steps = count_steps(config, len(datasets.train))
        self.settings = settings_of(config, datasets, prompt_format, self.fingerprints["model"], self.total_steps)
        self.check(start)

    def check(self, start: Start | None) -> None:
        """Compare this run with the checkpoint that it resumes from, and take over that one's history."""
        if start:
            resuming.compare(self.config, start, self.settings, self.fingerprints, self.total_steps)
        self.history = resuming.settings_history(start)
        inherited = start.state.origin if start and start.in_place else None
        self.origin = self.config.trainer.load_checkpoint_path or inherited  # the last checkpoint that was named

    def state(self) -> TrainerState:
        """The part of the trainer's state that is the same in every checkpoint of this run."""
        return TrainerState(
            settings=self.settings,
            settings_history=self.history,
            fingerprints=self.fingerprints,
            sets=[[name, tasks.fingerprint] for name, tasks in self.sets.items()],
            hub_commits=hub_commits(self.config),
            origin=self.origin,
        )

    def write_rows(self, checkpoint: Path) -> None:
        """Store each row's digest, by which a resumed run can tell a row that went bad from other data."""
        np.savez(checkpoint / resuming.ROWS_FILE, *(tasks.row_digests for tasks in self.sets.values()))
