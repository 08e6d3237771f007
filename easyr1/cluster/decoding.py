"""Turning tasks into prompts on the workers' threads: decoding and resizing their media, and tokenizing."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from easyr1.cluster.executor import Executor, Remote
from easyr1.config.schema import Config
from easyr1.data.prompts import RowError, build_prompt
from easyr1.models.prompt_format import PromptFormat
from easyr1.records import Pixels, Prompt, Task

PixelStore = Callable[[np.ndarray], Pixels]  # puts decoded pixels where every worker finds them
_MAX_THREADS = 8


class DecoderService:
    """A worker's side. Every worker has one, whether or not it has an engine."""

    uses_learner_group = False  # so after an error here, the learners can still save

    def __init__(self, config: Config, prompt_format: PromptFormat, store: PixelStore) -> None:
        self.format, self.store = prompt_format, store
        cores = (os.cpu_count() or 1) // config.trainer.n_gpus_per_node
        self._threads = ThreadPoolExecutor(min(_MAX_THREADS, max(1, cores)))
        self._started: dict[str, Future[Prompt]] = {}  # by the task's id

    def prefetch(self, tasks: list[Task]) -> None:
        """Start decoding these tasks, and forget any others."""
        wanted = {task.id: self._started.pop(task.id) for task in tasks if task.id in self._started}
        for future in self._started.values():
            future.cancel()
        self._started = wanted
        self._start(tasks)

    def decode(self, tasks: list[Task]) -> list[Prompt | RowError]:
        """Each task's prompt, or why it could not be loaded."""
        self._start(tasks)
        futures = [self._started[task.id] for task in tasks]
        for task in tasks:
            self._started.pop(task.id, None)
        return [error if isinstance(error := future.exception(), RowError) else future.result() for future in futures]

    def _start(self, tasks: list[Task]) -> None:
        for task in tasks:
            if task.id not in self._started:
                self._started[task.id] = self._threads.submit(build_prompt, task, self.format, self.store)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


class Decoders:
    """The driver's side. Tasks go to the ranks in turn, but one that was prefetched goes where it already is."""

    def __init__(self, config: Config, executor: Executor) -> None:
        self.ranks = executor.size
        self.remote = Remote(executor, DecoderService, config.trainer.collective_timeout)
        self._prefetched_on: dict[str, int] = {}  # by the task's id

    def prefetch(self, tasks: list[Task]) -> None:
        """Decode in the background what `decode` will be asked for next, and forget any earlier such tasks."""
        partitions = self._partitions(tasks)
        self._prefetched_on = {tasks[index].id: rank for rank, indices in enumerate(partitions) for index in indices}
        calls = [
            self.remote.start(rank, DecoderService.prefetch, [tasks[index] for index in indices])
            for rank, indices in enumerate(partitions)
        ]
        self.remote.results(calls)

    def decode(self, tasks: list[Task]) -> list[Prompt | RowError]:
        """Each task's prompt, or why it could not be loaded."""
        partitions = self._partitions(tasks)
        calls = [
            self.remote.start(rank, DecoderService.decode, [tasks[index] for index in indices])
            for rank, indices in enumerate(partitions)
        ]
        by_index = {}
        for indices, prompts in zip(partitions, self.remote.results(calls), strict=True):
            by_index.update(dict(zip(indices, prompts, strict=True)))
        return [by_index[index] for index in range(len(tasks))]

    def _partitions(self, tasks: list[Task]) -> list[list[int]]:
        partitions: list[list[int]] = [[] for _ in range(self.ranks)]
        for index, task in enumerate(tasks):
            partitions[self._prefetched_on.get(task.id, index % self.ranks)].append(index)
        return partitions
