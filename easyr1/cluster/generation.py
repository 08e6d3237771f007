"""The driver's view of generation: all the engines as one."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from easyr1.cluster.executor import Executor, PendingCall, Remote
from easyr1.cluster.out_of_memory import phase
from easyr1.config.schema import Config
from easyr1.engines.protocol import Completion, Engine, EngineLoad, Request
from easyr1.messages import UserError
from easyr1.records import Metrics

_MAX_ROUND = 16  # passes in one remote call. A call costs about a millisecond, and a pass at least five.
_ROUNDS_PER_RESPONSE = 64  # the driver acts a round or two late, which should be a small part of a response
_MIN_AGENT_ROUND = 4  # an agent is waiting for what has finished
_TAIL_SHARE = 0.1  # a pass is in the tail if it decodes at most this share of the most responses that ran at once


class RoundReport(NamedTuple):
    """What an engine did in one round of passes."""

    completions: list[Completion]
    passes: list[EngineLoad]  # its load before each forward pass
    load: EngineLoad  # and after the last


class EngineService:
    """A rank's engine, which the driver steps. This is the only part of this module that runs on the workers."""

    uses_learner_group = False  # so after an error here, the learners can still save

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def advance(self, new_requests: list[Request], min_passes: int, max_passes: int) -> RoundReport:
        """Submit the requests, and run one round: up to `max_passes`, but only `min_passes` once one has finished.

        It counts passes and not time, so that tensor-parallel ranks stay in step, and a run repeats exactly.
        """
        completions: list[Completion] = []
        passes: list[EngineLoad] = []
        with phase("generation"):
            for request in new_requests:
                self.engine.submit(request)
            while self.engine.busy and len(passes) < (min_passes if completions else max_passes):
                passes.append(self.engine.load)
                completions += self.engine.step()
        return RoundReport(completions, passes, self.engine.load)

    def abort(self, request_ids: list[int] | None) -> RoundReport:
        """Stop these requests, or all. The completions hold what they had sampled."""
        return RoundReport(self.engine.abort(request_ids), [], self.engine.load)


class Engines:
    """The engines on an executor's ranks. Each is a tensor-parallel group of consecutive ranks."""

    def __init__(self, config: Config, executor: Executor) -> None:
        self.executor, self.ranks_per_engine = executor, config.worker.rollout.tensor_parallel_size
        self.count = executor.size // self.ranks_per_engine
        self.are_remote = config.world_size > 1
        self.version: int | None = None  # of the weights that they should hold
        # No collective would notice a frozen engine, hence the timeout.
        self.remote = Remote(executor, EngineService, config.trainer.collective_timeout)


@dataclass
class _EngineState:
    """What the driver knows about one engine."""

    ranks: range
    unfinished: set[int] = field(default_factory=set)  # request ids
    unsent: list[Request] = field(default_factory=list)
    calls: list[PendingCall[RoundReport]] = field(default_factory=list)  # the round under way, one per rank
    has_queue: bool = False  # some of the requests that it has been sent have not begun, as far as is known
    passes: list[EngineLoad] = field(default_factory=list)


class Generation:
    """One spell of generating. Requests may arrive while others run, and leaving the `with` block aborts the rest.

    The engines work in rounds of a few passes. In `lockstep`, `advance` waits for every engine's round, so the order
    in which the driver sees things, and all that it decides from that, is the same in every run. Without it, `advance`
    returns with the first engine that has news, which suits agents, whose calls depend on timing anyway.
    """

    def __init__(self, engines: Engines, max_tokens: int, lockstep: bool) -> None:
        self.engines, self.lockstep = engines, lockstep
        width = engines.ranks_per_engine
        self._states = [_EngineState(range(start, start + width)) for start in range(0, engines.count * width, width)]
        self._finished: list[Completion] = []  # received, and not yet returned by `advance`
        self._prompt_tokens = self._cached_tokens = 0
        if not engines.are_remote:
            self._round = 1, 1
        elif lockstep:
            passes = min(max(max_tokens // _ROUNDS_PER_RESPONSE, 1), _MAX_ROUND)
            self._round = passes, passes
        else:
            self._round = _MIN_AGENT_ROUND, 2 * _MAX_ROUND

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.busy and not self.engines.executor.broken:
            self.engines.remote.all(EngineService.abort, None)

    @property
    def busy(self) -> bool:
        """Whether `advance` has anything more to return."""
        return bool(self._finished) or any(state.unfinished for state in self._states)

    @property
    def has_room(self) -> bool:
        """Whether every request so far has begun, so that another would not just wait in a queue."""
        return not any(state.unsent or state.has_queue for state in self._states)

    @property
    def passes(self) -> int:
        """The forward passes so far of the engine that has run the most."""
        return max(len(state.passes) for state in self._states)

    def submit(self, request: Request, engine: int) -> None:
        self._states[engine].unsent.append(request)
        self._states[engine].unfinished.add(request.id)

    def advance(self) -> list[Completion]:
        """Run a round on every engine that has work, and return the requests that have finished."""
        self._start_rounds()
        running = [state for state in self._states if state.calls]
        if running and not self.lockstep:
            calls = [call for state in running for call in state.calls]
            running = [running[self.engines.executor.first_done(calls) // self.engines.ranks_per_engine]]
        self._receive(running)
        if self.lockstep and self.engines.are_remote:
            self._start_rounds()  # so that the GPUs work while the driver goes through these results
        finished, self._finished = self._finished, []
        return finished

    def abort(self, request_ids: set[int]) -> list[Completion]:
        """Stop these requests, and return what they had sampled. One that was never sent has no completion."""
        affected = [state for state in self._states if state.unfinished & request_ids]
        self._receive([state for state in affected if state.calls])
        for state in affected:
            sent = (state.unfinished & request_ids) - {request.id for request in state.unsent}
            state.unsent = [request for request in state.unsent if request.id not in request_ids]
            state.unfinished -= request_ids
            if sent:
                state.calls = [
                    self.engines.remote.start(rank, EngineService.abort, sorted(sent)) for rank in state.ranks
                ]
        self._receive([state for state in affected if state.calls])
        aborted = [completion for completion in self._finished if completion.request_id in request_ids]
        self._finished = [completion for completion in self._finished if completion.request_id not in request_ids]
        return aborted

    def metrics(self) -> Metrics:
        """The busiest engine's passes, the share of them that decoded only a few responses, and the prompts' reuse."""
        passes = max((state.passes for state in self._states), key=len)
        peak = max((load.running for load in passes), default=0)
        in_tail = sum(not load.waiting and load.running <= _TAIL_SHARE * peak for load in passes)
        return {
            "perf/generation_passes": len(passes),
            "perf/tail_share": in_tail / max(len(passes), 1),
            "perf/prefix_cache_hit_rate": self._cached_tokens / max(self._prompt_tokens, 1),
        }

    def _start_rounds(self) -> None:
        remote = self.engines.remote
        for state in self._states:
            if state.unfinished and not state.calls:
                requests, state.unsent = state.unsent, []
                state.has_queue |= bool(requests)
                state.calls = [
                    remote.start(rank, EngineService.advance, requests, *self._round) for rank in state.ranks
                ]

    def _receive(self, states: list[_EngineState]) -> None:
        """Wait for these engines' calls under way."""
        reports = self.engines.remote.results([call for state in states for call in state.calls])
        for state, report in zip(states, reports[:: self.engines.ranks_per_engine], strict=True):  # its ranks agree
            state.calls, state.has_queue = [], report.load.waiting > 0
            state.passes += report.passes
            for completion in report.completions:
                self._require_current_weights(completion)
                state.unfinished.discard(completion.request_id)
                self._prompt_tokens += completion.prompt_tokens
                self._cached_tokens += completion.cached_tokens
            self._finished += report.completions

    def _require_current_weights(self, completion: Completion) -> None:
        """Compare versions, since bf16 noise can hide a missed sync from the log-prob gap."""
        if completion.policy_version != self.engines.version:
            raise UserError(
                f"The engine sampled from version {completion.policy_version} of the weights instead of "
                f"{self.engines.version}: a weight sync was missed. This is a bug in easyr1. Please report it."
            )
