"""The trainer's side of the runner processes: it assigns episodes to them, and replaces those that hang or die."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from easyr1.agents.runner import AttemptResult, EpisodeJob
from easyr1.config.schema import AgentConfig
from easyr1.plugins import Script
from easyr1.supervisor.process import SupervisedProcess

GRACE_SECONDS = 10.0  # for a runner to report an episode's timeout by itself, before the runner counts as hung


class RunnerLost(Exception):
    """The runner process hung or died. Any of the `episodes` that it was playing may be the cause."""

    def __init__(self, reason: str, episodes: int) -> None:
        super().__init__(reason)
        self.episodes = episodes


class _RunningJob(NamedTuple):
    result: asyncio.Future[AttemptResult]
    max_concurrent: int  # the most episodes, this one included, that its runner may play at once


class _Runner:
    """One runner process. Its methods run on the event loop, while two threads do the blocking reads and writes."""

    def __init__(self, plugin: Script, config: AgentConfig, url: str) -> None:
        self.jobs: dict[str, _RunningJob] = {}  # by the job's API key
        self.accepts_jobs = True
        self._loop = asyncio.get_running_loop()
        self._process = SupervisedProcess("easyr1.agents.runner")
        self._outbox: queue.SimpleQueue[EpisodeJob | None] = queue.SimpleQueue()  # None ends the writing thread
        loaded: Future[None] = Future()
        loaded.set_running_or_notify_cancel()  # so that cancelling `ready` leaves it for the thread to set
        self.ready = asyncio.wrap_future(loaded)
        threading.Thread(target=self._read_results, args=(plugin, (config, url), loaded), daemon=True).start()
        threading.Thread(target=self._write_jobs, daemon=True).start()

    def has_room(self, max_concurrent: int) -> bool:
        """Whether one more episode keeps within its own limit, and within those of the episodes already here."""
        limit = min([max_concurrent, *(job.max_concurrent for job in self.jobs.values())])
        return self.accepts_jobs and len(self.jobs) < limit

    async def run(self, job: EpisodeJob, max_concurrent: int, timeout: float) -> AttemptResult:
        result = self._loop.create_future()
        self.jobs[job.api_key] = _RunningJob(result, max_concurrent)
        still_playing = True  # if this call is cancelled, nothing stops the episode in the runner
        try:
            await asyncio.shield(self.ready)
            if not result.done():
                self._outbox.put(job)
            await asyncio.wait([result], timeout=timeout + GRACE_SECONDS)
            if not result.done():
                self._kill(f"It blocked its runner for longer than worker.agent.max_timeout={timeout:g} s.")
            still_playing = result.result().still_playing
            return result.result()
        finally:
            del self.jobs[job.api_key]
            if still_playing:
                self.accepts_jobs = False

    def close(self) -> None:
        self.ready.cancel()
        self._kill("The run has ended.")

    def _kill(self, reason: str) -> None:
        """End the process and all that it started. Its unfinished episodes raise `RunnerLost`."""
        self.accepts_jobs = False
        unfinished = [job.result for job in self.jobs.values() if not job.result.done()]
        for result in unfinished:
            result.set_exception(RunnerLost(reason, len(unfinished)))
            result.exception()  # marks it as seen, or asyncio would log it if its episode has been cancelled
        self._outbox.put(None)
        self._process.kill()

    def _finish(self, api_key: str, result: AttemptResult) -> None:
        job = self.jobs.get(api_key)
        if job and not job.result.done():
            job.result.set_result(result)

    def _write_jobs(self) -> None:
        with contextlib.suppress(ConnectionError):  # the reading thread reports the death
            while job := self._outbox.get():
                self._process.send(job)

    def _read_results(self, plugin: Script, settings: tuple[AgentConfig, str], loaded: Future[None]) -> None:
        try:
            self._process.load_script(plugin, settings)
        except Exception as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        try:
            while True:
                message = self._process.receive()
                self._call_on_loop(self._finish, message["api_key"], AttemptResult(**message["result"]))
        except ConnectionError:
            self._call_on_loop(self._kill, "Its runner process died.")

    def _call_on_loop(self, function: Callable[..., None], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the run has ended, and the loop is closed
            self._loop.call_soon_threadsafe(function, *arguments)


class RunnerPool:
    """Keeps `size` runner processes available. All of its methods run on one event loop."""

    def __init__(self, config: AgentConfig, size: int, url: str) -> None:
        kind = "environment" if config.environment else "workflow"
        self.plugin = Script.read(getattr(config, kind), f"worker.agent.{kind}")
        self._config = config
        self._size = size
        self._url = url
        self._runners: list[_Runner] = []
        self._job_ended = asyncio.Event()

    async def start(self) -> None:
        """Wait for the runners to load the script. Raises a `UserError` if it does not import, or is not an agent."""
        self._replace_runners()
        for error in await asyncio.gather(*(runner.ready for runner in self._runners), return_exceptions=True):
            if error:
                raise error

    async def run(self, job: EpisodeJob, max_concurrent: int) -> AttemptResult:
        """Play the job on the emptiest runner, among at most `max_concurrent` episodes. Raises `RunnerLost`."""
        while True:
            self._replace_runners()
            available = [runner for runner in self._runners if runner.has_room(max_concurrent)]
            if available:
                break
            self._job_ended.clear()
            await self._job_ended.wait()
        emptiest = min(available, key=lambda runner: len(runner.jobs))
        try:
            return await emptiest.run(job, max_concurrent, self._config.max_timeout)
        finally:
            self._job_ended.set()

    def stop(self) -> None:
        for runner in self._runners:
            runner.close()

    def _replace_runners(self) -> None:
        """Start a runner for each that takes no more jobs. The old one is closed once its episodes have ended."""
        for runner in list(self._runners):
            if not runner.accepts_jobs and not runner.jobs:
                runner.close()
                self._runners.remove(runner)
        missing = self._size - sum(runner.accepts_jobs for runner in self._runners)
        for _ in range(missing):
            self._runners.append(_Runner(self.plugin, self._config, self._url))
