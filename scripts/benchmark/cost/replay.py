"""Replaying seeded response lengths through the real sampler, stream and generation code, with no model.

Only the ends are stand-ins: an engine that schedules as vLLM does but computes nothing, and a reward that answers at
once. Each engine and each reward process has a clock that its work advances, so the time spent waiting shows too.
"""

import heapq
import math
import random
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from easyr1.cluster.executor import Executor, PendingCall
from easyr1.cluster.generation import EngineService
from easyr1.cluster.workers import Workers
from easyr1.config.schema import Config
from easyr1.engines.protocol import Completion, EngineLoad, Request, Sample
from easyr1.records import Prompt, Task
from easyr1.tracking.stopwatch import Stopwatch
from easyr1.training.interrupts import Interrupts
from easyr1.training.rollout.partial import PartialSampler
from easyr1.training.rollout.runner import RolloutRunner
from easyr1.training.rollout.sampler import Sampler

ROWS = 100_000


@dataclass(frozen=True)
class RewardCost:
    """What scoring takes. Each process has a core to itself."""

    group_seconds: Sequence[float] = (0.0,)  # the rows take these in turn
    processes: int = 1


@dataclass(frozen=True)
class Workload:
    """Lengths are log-normal. Half of their variance is between prompts, and half between a prompt's responses."""

    prompt_tokens: int
    mean_response: float
    sigma: float = 0.8
    keep_rate: float = 0.4  # the share of rows that online filtering keeps
    cache_tokens: float = math.inf  # of one engine
    state_tokens: float = 0  # the room there that a response's recurrent state takes
    max_sequences: int = 1024  # that one engine decodes at once
    reward: RewardCost = field(default_factory=RewardCost)
    # Seconds for a pass, from its prompts, their tokens, the tokens that it decodes, and the cached tokens it reads.
    price: Callable[[int, int, int, int], float] = lambda *_: 1.0

    def length(self, row: int, seed: int) -> int:
        deviation = random.Random(row).gauss() + random.Random(seed).gauss()
        return max(1, round(self.mean_response * math.exp(self.sigma * deviation / 2**0.5 - self.sigma**2 / 2)))

    def is_kept(self, row: int) -> bool:
        return random.Random(f"keep {row}").random() < self.keep_rate


@dataclass(eq=False)
class Job:
    request: Request
    totals: list[int]  # each response's whole length, with any tokens from earlier steps
    lengths: list[int]  # what is left of that for this request
    began: int | None = None  # the passes that had run when it was admitted

    def samples(self, passes: int) -> list[Sample]:
        """Every token's id is its response's whole length, which tells a later request how far to go on."""
        samples = []
        for total, length in zip(self.totals, self.lengths, strict=True):
            count = 0 if self.began is None else min(length, passes - self.began)
            samples.append(
                Sample(np.full(count, total), np.zeros(count, np.float32), "stop" if count == length else None)
            )
        return samples


class ReplayEngine:
    """Continuous batching: each pass decodes every running response, and prefills as many prompts as fit beside them.

    A request is admitted if the cache holds all that it will need, which a real engine cannot know, so none is
    ever preempted.
    """

    def __init__(self, workload: Workload, prefill_tokens: int) -> None:
        self.workload, self.prefill_tokens, self.version = workload, prefill_tokens, 0
        self.waiting: deque[Job] = deque()
        self.running: dict[int, Job] = {}
        self.seconds = 0.0  # spent in passes
        self.passes = 0
        # Sums over what is running, kept up to date so that a pass costs no loop over its responses.
        self._live = self._cached = self._reserved = 0
        self._ends: dict[int, list[tuple[Job, int]]] = defaultdict(list)  # by pass: a job, and a response's length

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def load(self) -> EngineLoad:
        return EngineLoad(self._live, len(self.waiting))

    def submit(self, request: Request) -> None:
        row, earlier = int(request.prompt.ids[0]), len(request.prompt.ids) - self.workload.prompt_tokens
        if earlier:
            totals = [int(request.prompt.ids[-1])]
        else:
            totals = [self.workload.length(row, request.seed + index) for index in range(request.n)]
        lengths = [min(total - earlier, request.sampling.max_tokens) for total in totals]
        self.waiting.append(Job(request, totals, lengths))

    def step(self) -> list[Completion]:
        admitted = self._admit()
        prefilled = sum(len(job.request.prompt.ids) for job in admitted)
        self.seconds += self.workload.price(len(admitted), prefilled, self._live, self._cached)
        self.passes += 1
        self._cached += self._live
        ended = [
            (job, length) for job, length in self._ends.pop(self.passes, []) if self.running.get(job.request.id) is job
        ]
        for _, length in ended:
            self._release(length, length)
        finished = {job.request.id for job, length in ended if length == max(job.lengths)}
        return [self._remove(self.running[number]) for number in sorted(finished)]

    def abort(self, request_ids: list[int] | None = None) -> list[Completion]:
        chosen = None if request_ids is None else set(request_ids)
        jobs = [job for job in [*self.running.values(), *self.waiting] if chosen is None or job.request.id in chosen]
        return [self._remove(job) for job in jobs]

    def _admit(self) -> list[Job]:
        admitted: list[Job] = []
        budget = self.prefill_tokens
        while self.waiting:
            job = self.waiting[0]
            prompt = len(job.request.prompt.ids)
            reserved, live = self._reserved + prompt + sum(job.lengths), self._live + len(job.lengths)
            room = self.workload.cache_tokens - live * self.workload.state_tokens
            is_full = reserved > room or live > self.workload.max_sequences
            budget -= prompt
            if (is_full and self.running) or (budget < 0 and admitted):
                break
            admitted.append(self.waiting.popleft())
            self.running[job.request.id], job.began = job, self.passes
            self._reserved, self._live = reserved, live
            self._cached += prompt  # a group's prompt is read once a pass, at best
            for length in job.lengths:
                self._ends[self.passes + length].append((job, length))
        return admitted

    def _release(self, length: int, sampled: int) -> None:
        self._live, self._reserved, self._cached = self._live - 1, self._reserved - length, self._cached - sampled

    def _remove(self, job: Job) -> Completion:
        if job.began is None:
            self.waiting.remove(job)
        else:
            del self.running[job.request.id]
            self._reserved -= len(job.request.prompt.ids)
            self._cached -= len(job.request.prompt.ids)
            for length in job.lengths:
                if length > self.passes - job.began:
                    self._release(length, self.passes - job.began)
        return Completion(job.request.id, job.samples(self.passes), self.version)


class ReplayExecutor(Executor):
    """A call starts when the driver makes it or its rank is free, and the driver goes on when it has ended."""

    def __init__(self, config: Config, workload: Workload) -> None:
        self.size, self.workload, self.now = config.engine_ranks, workload, 0.0
        self.engines = [ReplayEngine(workload, config.worker.rollout.max_num_batched_tokens) for _ in range(self.size)]
        self._free_at = [0.0] * self.size

    def start(self, rank, service, method, arguments):
        engine, result = self.engines[rank], None
        before = engine.seconds
        if service is EngineService:
            result = getattr(EngineService(engine), method)(*arguments)
        elif method == "decode":
            result = [self._prompt(task) for task in arguments[0]]
        self._free_at[rank] = max(self._free_at[rank], self.now) + engine.seconds - before
        return PendingCall(rank, method, (result, self._free_at[rank]))

    def _prompt(self, task: Task) -> Prompt:
        tokens = self.workload.prompt_tokens
        return Prompt("", np.full(tokens, task.answer), np.arange(tokens)[None])

    def results(self, calls, timeout=math.inf):
        self.now = max([self.now, *(call.handle[1] for call in calls)])
        return [call.handle[0] for call in calls]

    def first_done(self, calls):
        return min(range(len(calls)), key=lambda index: calls[index].handle[1])

    def wait_ready(self):
        """There is nothing to load."""

    def store(self, pixels):
        raise NotImplementedError

    def close(self):
        """There is nothing to end."""


class _TimedScores(Future):
    """Scores that are there at once, but whose reader's clock moves on to when they would have been."""

    def __init__(self, rewards: "ReplayRewards", ready_at: float) -> None:
        super().__init__()
        self.rewards, self.ready_at = rewards, ready_at

    def result(self, timeout=None):
        wait = max(0.0, self.ready_at - self.rewards.executor.now)
        self.rewards.executor.now += wait
        self.rewards.waited += wait
        return super().result()


class ReplayRewards:
    """A row's groups are either always kept, or always all wrong. It notes each call's rows and the time."""

    needs_ids = False

    def __init__(self, workload: Workload, executor: ReplayExecutor) -> None:
        self.workload, self.executor, self.calls = workload, executor, []
        self.begin_step()

    def begin_step(self) -> None:
        """The update in between has left every process idle."""
        self.waited, self._free_at = 0.0, [0.0] * self.workload.reward.processes

    def expect_calls_of(self, responses):
        """It never fails."""

    def normalize(self, group):
        """It has one function."""

    def submit(self, groups, locations, routes):
        rows, seconds = [group[0]["ground_truth"] for group in groups], self.workload.reward.group_seconds
        begins = max(heapq.heappop(self._free_at), self.executor.now)  # on the first process to be free
        future = _TimedScores(self, begins + sum(seconds[row % len(seconds)] for row in rows))
        heapq.heappush(self._free_at, future.ready_at)
        self.calls.append((rows, self.executor.now))
        kept = [self.workload.is_kept(row) for row in rows]
        pairs = zip(groups, kept, strict=True)
        future.set_result([[{"overall": float(keep and i % 2)} for i in range(len(group))] for group, keep in pairs])
        return future


class _Rows:
    """A table whose every row has its index as its answer."""

    def __init__(self, rows: int) -> None:
        self.rows, self.sources, self.parts = rows, {}, {}

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> Task:
        return Task(f"train/{row}", f"row {row}", [], (), row, {})


class Replay:
    """A run's rollouts without the training between them."""

    def __init__(self, config: Config, workload: Workload, rows: int = ROWS) -> None:
        self.executor = ReplayExecutor(config, workload)
        self.rewards = ReplayRewards(workload, self.executor)
        tokenizer = SimpleNamespace(decode=lambda ids, **_: "")
        prompt_format = SimpleNamespace(tokenizer=tokenizer, unexpanded_ids=lambda prompt: prompt.ids)
        runner = RolloutRunner(Workers(config, self.executor), prompt_format, self.rewards, None, None, Interrupts())
        kind = PartialSampler if config.algorithm.partial_rollout.enable else Sampler
        self.sampler = kind(_Rows(rows), runner, total_steps=2**31)

    def step(self, number: int) -> tuple[list, dict]:
        """The step's groups, and its metrics with the seconds spent on the engines and in waiting for the reward."""
        self.rewards.begin_step()
        began = self.executor.now
        groups, metrics = self.sampler.collect(number, Stopwatch(lambda _: None))
        waited = self.rewards.waited
        return groups, metrics | {"seconds": self.executor.now - began - waited, "reward_wait": waited}
