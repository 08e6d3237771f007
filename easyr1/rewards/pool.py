"""The pool of scoring processes, which score responses while generation goes on."""

import pickle
import queue
import threading
import zlib
from concurrent.futures import Future
from pathlib import Path
from typing import Self

from easyr1.config.schema import RewardConfig
from easyr1.plugins import Script
from easyr1.rewards.health import RewardMonitor
from easyr1.rewards.inputs import RewardInput, RewardScore
from easyr1.rewards.isolation import Scorer
from easyr1.rewards.pool_size import pool_size, usable_cores, usable_memory
from easyr1.rewards.process import ScoreRequest, ScoringProcess
from easyr1.rewards.scores import Outcome

GroupScores = list[list[RewardScore | None]]  # [group][response], with None for a response that could not be scored


class RewardPool:
    """Scoring processes, each driven by a thread that takes jobs from one queue.

    There are `num_cpus`. If that is unset there is one, since a script may count its calls, hold a model or limit its
    requests to a server. Only one that says it is `STATELESS` then gets as many as suit the machine.

    The processes start in the background, so the constructor does not wait for the script's import.
    """

    def __init__(self, config: RewardConfig, key: str = "worker.reward.reward_function", pools: int = 1) -> None:
        """`pools` is how many the run has, this one included."""
        plugin = Script.read(config.reward_function, key)
        self.name = f"{Path(plugin.path).name}:{plugin.name}"
        self._plugin, self._config, self._pools = plugin, config, pools
        self._monitor = RewardMonitor(self.name, config.max_failure_share)
        # A job is the groups to score, and the future of their scores. None ends one thread.
        self._jobs: queue.SimpleQueue[tuple[list[list[ScoreRequest]], Future[GroupScores]] | None] = queue.SimpleQueue()
        self._closed = False
        self._lock = threading.Lock()  # so that no process is added while the pool closes
        self._processes: list[ScoringProcess] = []
        self._ready: list[Future[None]] = []
        self._threads: list[threading.Thread] = []
        self._grow_to(config.num_cpus or 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def wait_ready(self) -> None:
        """Wait for every process to load the script.

        Raises a `UserError` if the script does not import, lacks the function or rejects the kwargs.
        """
        for ready in self._ready:  # the first process adds any others before it is ready
            ready.result()

    @property
    def size(self) -> int:
        """The number of processes. Known after `wait_ready`."""
        return len(self._processes)

    @property
    def convention(self) -> str:
        """How the function is called: easyr1, pair, verl or trl. Known after `wait_ready`."""
        return self._processes[0].convention

    @property
    def needs_ids(self) -> bool:
        """Whether the inputs must carry `response_ids`. Known after `wait_ready`."""
        return self._processes[0].needs_ids

    def expect_calls_of(self, responses: int) -> None:
        """Take the share of failures of at least this many, so that one bad row in a small first call stops nothing."""
        self._monitor.raise_min_responses(responses)

    def submit(self, groups: list[list[RewardInput]], locations: list[str]) -> Future[GroupScores]:
        """Score whole groups in one call. `locations` names each group's row, for messages.

        A response that raises, hangs, crashes or is not finite gets None. The future raises a `UserError` if the
        function breaks its contract, or fails too often.
        """
        if self._closed:
            raise RuntimeError("The reward pool is closed.")
        requests = [
            [_make_request(reward_input, index, location) for index, reward_input in enumerate(group)]
            for group, location in zip(groups, locations, strict=True)
        ]
        future: Future[GroupScores] = Future()
        self._jobs.put((requests, future))
        return future

    def close(self) -> None:
        """End the processes. Unfinished futures raise `CancelledError`."""
        with self._lock:
            self._closed = True
        for process in self._processes:
            process.cancel()
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _grow_to(self, size: int) -> None:
        with self._lock:
            while len(self._processes) < size and not self._closed:
                process, ready = ScoringProcess(self._plugin, self._config), Future[None]()
                thread = threading.Thread(
                    target=self._run_jobs, args=(process, ready), name="easyr1-reward", daemon=True
                )
                self._processes.append(process)
                self._ready.append(ready)
                self._threads.append(thread)
                thread.start()

    def _run_jobs(self, process: ScoringProcess, ready: Future[None]) -> None:
        """One thread's life: start its process, score jobs until the pool closes, and end the process."""
        scorer = Scorer(process, self.name, self._config.timeout)
        try:
            process.start()
            if self._config.num_cpus is None and process.is_stateless and process is self._processes[0]:
                self._grow_to(pool_size(usable_cores(), usable_memory(), process.memory_bytes, self._pools))
            ready.set_result(None)
        except Exception as error:
            ready.set_exception(error)
        while job := self._jobs.get():
            groups, future = job
            if self._closed:
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    ready.result()  # if the script did not load, every job fails with that error
                    future.set_result(self._score(groups, scorer, process))
                except Exception as error:
                    future.set_exception(error)
        process.close()

    def _score(self, groups: list[list[ScoreRequest]], scorer: Scorer, process: ScoringProcess) -> GroupScores:
        scores: dict[ScoreRequest, RewardScore | None] = {}

        def report(request: ScoreRequest, outcome: Outcome) -> None:
            if isinstance(outcome, str):
                self._monitor.record_failure(request, outcome, process)
                scores[request] = None
            else:
                scores[request] = self._monitor.record_scores(outcome)

        self._monitor.begin_call(responses=sum(len(group) for group in groups))
        scorer.score(groups, report)
        return [[scores[request] for request in group] for group in groups]


def _make_request(reward_input: RewardInput, index: int, location: str) -> ScoreRequest:
    """The request for response `index` of its group.

    Its seed does not depend on which process scores it or on where the data files are, so a resumed run repeats.
    """
    identity = [index, *(reward_input.get(key) for key in ("step", "problem_id", "prompt", "response"))]
    seed = zlib.crc32(ascii(identity).encode())
    return ScoreRequest(pickle.dumps(reward_input), seed, location, reward_input.get("response", ""))
