"""WebRL's curriculum: new rows from the last phase's failures, kept if the critic finds them hard but possible."""

import asyncio
import copy
import dataclasses
import inspect
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from easyr1.cluster.workers import Workers
from easyr1.config.sets import SetSettings
from easyr1.data.blobs import as_cell
from easyr1.data.scan import Scanner, ScanResult
from easyr1.files import write_atomically
from easyr1.messages import UserError, warn_once
from easyr1.methods.shared.critic import compute_values
from easyr1.methods.webrl.formulas import success_probability
from easyr1.models.prompt_format import PromptFormat
from easyr1.plugins import explain
from easyr1.records import Branch, Group, Metrics, Prompt, Task, Trunk
from easyr1.seeds import derive_seed
from easyr1.tracking.files import json_lines, plain

PROPOSER_KEY = "algorithm.webrl.proposer"


class FailureCurriculum:
    """A `Curriculum` whose tasks come from the user's proposer."""

    def __init__(self, workers: Workers, prompt_format: PromptFormat, proposer: Callable[..., Any]) -> None:
        self.workers, self.format, self.proposer = workers, prompt_format, proposer
        self.config, self.settings = workers.config, workers.config.algorithm.webrl
        self.failures: list[dict[str, Any]] = []  # the last phase's rows that no episode solved

    def new_tasks(
        self, step: int, first_prompts: Callable[[list[Task]], list[Prompt | None]]
    ) -> tuple[list[Task], Metrics]:
        proposed = self._propose(step) if self.failures else []
        chosen = self._within_reach(proposed, first_prompts(proposed)) if proposed else []
        chosen = chosen[: self.config.data.rollout_batch_size]
        return chosen, {"webrl/proposed_tasks": len(proposed), "webrl/new_tasks": len(chosen)}

    def observe(self, groups: list[Group]) -> None:
        self.failures = [
            self._as_row(group.task)
            for group in groups
            if all(episode.reward < self.settings.success_threshold for episode in group.episodes)
        ]

    def _as_row(self, task: Task) -> dict[str, Any]:
        """The task's columns as JSON, with its media in a form that does not depend on where its table lies."""
        row = plain(task.columns)
        for kind, key in (("image", self.config.data.image_key), ("video", self.config.data.video_key)):
            if cells := [as_cell(medium.source) for medium in task.media if medium.shape.kind == kind]:
                row[key] = cells
        return row

    def _propose(self, step: int) -> list[Task]:
        """Call the proposer. Its rows go through a file, so they are read as any row is, and the user can see them."""
        count, seed = self.config.data.rollout_batch_size, derive_seed(self.config.data.seed, "propose", step) % 2**31
        try:
            rows = self.proposer(copy.deepcopy(self.failures), count, seed, **self.settings.proposer_kwargs)
            if inspect.iscoroutine(rows):
                rows = asyncio.run(rows)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"{PROPOSER_KEY} failed before phase {step}.\n{explain(error)}") from None
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise UserError(f"{PROPOSER_KEY} must return a list of rows, each a dict, but gave {rows!r:.80}.")
        if not rows:
            return []
        file = Path(self.config.run_folder, "curriculum", f"phase_{step}.jsonl")
        write_atomically(file, json_lines(rows))
        data = dataclasses.replace(self.config.data, row_transform=None)  # the failed rows have been through it
        table, found = SetSettings("", [str(file)], None, data, self.config.worker.reward), ScanResult(f"phase_{step}")
        Scanner(self.config, table, self.format, "train_files").scan(found)
        if errors := [*found.table_errors, *(": ".join(error) for error in found.row_errors + found.overlong)]:
            warn_once(f"Some of the rows from {PROPOSER_KEY} are left out, such as {errors[0]}", topic=PROPOSER_KEY)
        return [pickle.loads(task) for task in found.tasks]  # the scan has just pickled them, to save memory

    def _within_reach(self, tasks: list[Task], prompts: list[Prompt | None]) -> list[Task]:
        """The tasks whose first state the critic values between the two bounds."""
        loaded = [(task, prompt) for task, prompt in zip(tasks, prompts, strict=True) if prompt]
        # The value before a response's first token does not depend on that token, so any will do.
        trunks = [Trunk(prompt, [Branch(np.zeros(1, np.int64), np.zeros(1, np.float32))]) for _, prompt in loaded]
        compute_values(self.workers, trunks)
        return [
            task
            for (task, _), trunk in zip(loaded, trunks, strict=True)
            if self.settings.value_low <= success_probability(trunk.branches[0]) <= self.settings.value_high
        ]
