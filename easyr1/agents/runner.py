"""The runner process: it loads the user's environment or workflow, and plays many episodes at once.

The trainer sends an `EpisodeJob` for each attempt at an episode, and gets its `AttemptResult` when it ends.
"""

import asyncio
import inspect
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from easyr1.agents.environment import ENDING_KEY, play_episode
from easyr1.config.schema import AgentConfig
from easyr1.messages import UserError
from easyr1.plugins import Script, explain
from easyr1.rewards.scores import ContractError, read_score
from easyr1.supervisor.child import TrainerConnection


class EpisodeJob(NamedTuple):
    """One attempt at an episode."""

    api_key: str  # for the endpoint; it also identifies the job
    task: dict[str, Any]  # the row, with its prompt as `messages`
    seed: int  # the same for a whole group


@dataclass(frozen=True)
class AttemptResult:
    """How an attempt ended. It has scores unless one of the two errors is set."""

    scores: dict[str, float] = field(default_factory=dict)
    invalid_turns: list[int] = field(default_factory=list)
    ending: dict[str, Any] | None = None
    error: str | None = None  # it raised, timed out or gave no finite score, and may be tried again
    contract_error: str | None = None  # it returned something that is not a score, which stops the run
    still_playing: bool = False  # it timed out in a thread, which cannot be stopped, so the runner must be replaced


def serve(trainer: TrainerConnection) -> None:
    """Load the agent, then play episodes until the trainer disconnects."""
    agent = trainer.load_script(_UserAgent)
    trainer.send_ready()
    asyncio.run(_play_jobs(agent, trainer))


async def _play_jobs(agent: "_UserAgent", trainer: TrainerConnection) -> None:
    async def play_and_report(job: EpisodeJob) -> None:
        result = await agent.attempt(job)
        trainer.send({"api_key": job.api_key, "result": asdict(result)})

    running = set()  # the event loop keeps only weak references to its tasks
    while True:
        job = await _run_in_thread(trainer.receive)
        task = asyncio.create_task(play_and_report(job))
        running.add(task)
        task.add_done_callback(running.discard)


def _run_in_thread(function: Callable[..., Any], *arguments: Any) -> "asyncio.Future[Any]":
    """Like `asyncio.to_thread`, but in a new daemon thread, which can be left behind if it never returns."""
    result: Future[Any] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(function(*arguments))
        except Exception as error:
            result.set_exception(error)
        except SystemExit as error:
            result.set_exception(RuntimeError(f"It called exit({error.code!r})."))

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)


class _UserAgent:
    """The user's environment class or workflow function, checked against the config."""

    def __init__(self, plugin: Script, config: AgentConfig, url: str) -> None:
        self.entry_point = plugin.load()
        self.config = config
        self.url = url
        self._check(plugin)

    def _check(self, plugin: Script) -> None:
        entry_point, config = self.entry_point, self.config
        name = f"{plugin.key}: {plugin.name} in {plugin.path}"
        if config.workflow and not inspect.iscoroutinefunction(entry_point):
            raise UserError(f"{name} must be `async def {plugin.name}(task, client)`.")
        if config.environment and inspect.isclass(entry_point) and not {"reset", "step"} <= set(dir(entry_point)):
            raise UserError(f"{name} must have the methods `reset` and `step`.")
        positional = ("task", "client") if config.workflow else ()
        try:
            inspect.signature(entry_point).bind(*positional, **config.kwargs)
        except TypeError as error:
            raise UserError(f"{name} does not take worker.agent.kwargs {list(config.kwargs)}: {error}.") from None

    async def attempt(self, job: EpisodeJob) -> AttemptResult:
        time_limit = asyncio.timeout(self.config.max_timeout)
        try:
            async with time_limit:
                return _read_result(await self._play(job))
        except ContractError as error:
            return AttemptResult(contract_error=str(error))
        except Exception as error:
            if time_limit.expired():
                message = f"It did not end within worker.agent.max_timeout={self.config.max_timeout:g} s."
                return AttemptResult(error=message, still_playing=bool(self.config.environment))
            return AttemptResult(error=explain(error))

    async def _play(self, job: EpisodeJob) -> Any:
        if self.config.environment:
            return await _run_in_thread(
                play_episode, self.entry_point, self.config, job.task, job.seed, self.url, job.api_key
            )
        import openai  # slow to import, and an environment does not need it

        # No proxy for loopback, no certificates to load for plain HTTP, and no retries, which would repeat turns.
        http_client = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        async with openai.AsyncOpenAI(
            base_url=self.url, api_key=job.api_key, http_client=http_client, max_retries=0, timeout=None
        ) as client:
            return await self.entry_point(job.task, client, **self.config.kwargs)


def _read_result(returned: Any) -> AttemptResult:
    """Read what an episode returned: a score as a reward function gives it, which may also list `invalid_turns`."""
    invalid_turns, ending = [], None
    if isinstance(returned, Mapping):
        returned = dict(returned)
        invalid_turns = [int(turn) for turn in returned.pop("invalid_turns", [])]
        ending = returned.pop(ENDING_KEY, None)
    outcome = read_score(returned, index=0)
    if isinstance(outcome, str):
        return AttemptResult(error=outcome)
    return AttemptResult({name: value for name, value in outcome.items() if value is not None}, invalid_turns, ending)
