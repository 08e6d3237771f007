"""Scores responses in killable processes, beside generation."""

import pickle
import queue
import threading
import zlib
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, Self

from easyr1.config.schema import RewardConfig
from easyr1.plugins import Plugin
from easyr1.rewards.health import Health
from easyr1.rewards.inputs import RewardInput, RewardScore
from easyr1.rewards.isolation import Scorer
from easyr1.rewards.process import EXIT_SECONDS, Request, ScoringProcess
from easyr1.rewards.scores import Outcome

GroupScores = list[list[RewardScore | None]]


class _Job(NamedTuple):
    groups: list[list[Request]]
    future: Future[GroupScores]


class RewardPool:
    """`num_cpus` scoring processes, each driven by a thread. They start in the background."""

    def __init__(self, config: RewardConfig) -> None:
        plugin = Plugin.read(config.reward_function, "worker.reward.reward_function")
        self._name = f"{Path(plugin.path).name}:{plugin.name}"
        self._timeout = config.timeout
        self._health = Health(self._name, config.max_failure_share)
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._closed = False
        self._processes = [ScoringProcess(plugin, config) for _ in range(config.num_cpus)]
        self._ready: list[Future[None]] = [Future() for _ in self._processes]
        self._threads = [
            threading.Thread(target=self._drive, args=pair, name="easyr1-reward", daemon=True)
            for pair in zip(self._processes, self._ready, strict=True)
        ]
        for thread in self._threads:
            thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def wait_ready(self) -> None:
        """Raises a UserError if the script does not import, lacks the function or rejects the kwargs."""
        for ready in self._ready:
            ready.result()

    @property
    def convention(self) -> str:
        """Whose signature the function has. Known once it is ready, as is `needs_ids`."""
        return self._processes[0].convention

    @property
    def needs_ids(self) -> bool:
        return self._processes[0].needs_ids

    def submit(self, groups: list[list[RewardInput]], locations: list[str]) -> Future[GroupScores]:
        """Score whole groups in one call. A response that hangs, crashes or is not finite gets None.

        The future raises a UserError if the function breaks its contract, or fails too often.
        """
        if self._closed:
            raise RuntimeError("The reward pool is closed.")
        requests = [
            [_request(one, index, location) for index, one in enumerate(group)]
            for group, location in zip(groups, locations, strict=True)
        ]
        job = _Job(requests, Future())
        self._jobs.put(job)
        return job.future

    def close(self) -> None:
        """End the processes. Unfinished futures raise `CancelledError`."""
        self._closed = True
        for process in self._processes:
            process.cancel()
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _drive(self, process: ScoringProcess, ready: Future[None]) -> None:
        scorer = Scorer(process, self._name, self._timeout)
        try:
            process.start()
            ready.set_result(None)
        except Exception as error:
            ready.set_exception(error)
        while job := self._jobs.get():
            if self._closed:
                job.future.cancel()
            if job.future.set_running_or_notify_cancel():
                try:
                    ready.result()
                    job.future.set_result(self._score(job.groups, scorer, process))
                except Exception as error:
                    job.future.set_exception(error)
        process.stop(grace=EXIT_SECONDS)

    def _score(self, groups: list[list[Request]], scorer: Scorer, process: ScoringProcess) -> GroupScores:
        scores: dict[Request, RewardScore | None] = {}

        def report(request: Request, outcome: Outcome) -> None:
            if isinstance(outcome, str):
                self._health.failed(request, outcome, process)
            scores[request] = None if isinstance(outcome, str) else self._health.scored(outcome)

        self._health.expect(sum(map(len, groups)))
        scorer.score(groups, report)
        return [[scores[request] for request in group] for group in groups]


def _request(reward_input: RewardInput, index: int, location: str) -> Request:
    # Seeded by nothing that depends on the process or on where the files are, so a resumed run repeats.
    identity = [index, *(reward_input.get(key) for key in ("step", "problem_id", "prompt", "response"))]
    seed = zlib.crc32(ascii(identity).encode())
    return Request(pickle.dumps(reward_input), seed, location, reward_input.get("response", ""))
