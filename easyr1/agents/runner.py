"""A runner process: it loads the user's script, and plays many episodes at once.

Jobs arrive pickled, and outcomes leave as lines of JSON.
"""

import asyncio
import inspect
import json
import os
import pickle
import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from easyr1.agents.environment import play
from easyr1.config.schema import AgentConfig
from easyr1.messages import UserError
from easyr1.plugins import Plugin, explain
from easyr1.rewards.scores import ContractError, read_score


class Job(NamedTuple):
    key: str  # the endpoint's, and the job's name
    task: dict[str, Any]
    seed: int  # the same for a whole group


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    channel = socket.socket(fileno=descriptor)
    jobs = channel.makefile("rb")

    def send(message: dict[str, Any]) -> None:
        channel.sendall(json.dumps(message).encode() + b"\n")

    async def work(player: _Player) -> None:
        running = set()
        while True:
            task = asyncio.create_task(player.attempt(await _in_thread(pickle.load, jobs), send))
            running.add(task)
            task.add_done_callback(running.discard)

    try:
        try:
            player = _Player(*pickle.load(jobs))
        except UserError as error:
            return send({"refused": str(error)})
        send({})
        asyncio.run(work(player))
    except (EOFError, ConnectionError):
        return None  # the trainer is done


def _in_thread(function: Callable[..., Any], *arguments: Any) -> "asyncio.Future[Any]":
    """A thread of its own, which can be left behind if it never returns."""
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


class _Player:
    def __init__(self, plugin: Plugin, config: AgentConfig, url: str) -> None:
        plugin.module(own_process=True)
        self.entry, self.config, self.url = plugin.load(), config, url
        name = f"{plugin.key}: {plugin.name} in {plugin.path}"
        if config.workflow and not inspect.iscoroutinefunction(self.entry):
            raise UserError(f"{name} must be `async def {plugin.name}(task, client)`.")
        if config.environment and inspect.isclass(self.entry) and not {"reset", "step"} <= set(dir(self.entry)):
            raise UserError(f"{name} must have the methods `reset` and `step`.")
        try:
            inspect.signature(self.entry).bind(*[None, None] * bool(config.workflow), **config.kwargs)
        except TypeError as error:
            raise UserError(f"{name} does not take worker.agent.kwargs {list(config.kwargs)}: {error}.") from None

    async def attempt(self, job: Job, send: Callable[[dict[str, Any]], None]) -> None:
        outcome: dict[str, Any]
        limit = asyncio.timeout(self.config.max_timeout)
        try:
            async with limit:
                outcome = _outcome(await self._play(job))
        except ContractError as error:
            outcome = {"contract": str(error)}
        except Exception as error:
            if limit.expired():
                late = f"It did not end within worker.agent.max_timeout={self.config.max_timeout:g} s."
                outcome = {"error": late, "stuck": bool(self.config.environment)}  # a thread cannot be cancelled
            else:
                outcome = {"error": explain(error)}
        send({"key": job.key, **outcome})

    async def _play(self, job: Job) -> Any:
        if self.config.environment:
            return await _in_thread(play, self.entry, self.config, job.task, job.seed, self.url, job.key)
        import openai

        # No proxy for loopback, no certificates to load for plain HTTP, and no retries, which would repeat turns.
        direct = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        options: dict[str, Any] = {"http_client": direct, "max_retries": 0, "timeout": None}
        async with openai.AsyncOpenAI(base_url=self.url, api_key=job.key, **options) as client:
            return await self.entry(job.task, client, **self.config.kwargs)


def _outcome(result: Any) -> dict[str, Any]:
    invalid = []
    if isinstance(result, Mapping):
        result = dict(result)
        invalid = [int(number) for number in result.pop("invalid_turns", [])]
    scores = read_score(result, 0)
    if isinstance(scores, str):
        return {"error": scores}
    return {"scores": {name: value for name, value in scores.items() if value is not None}, "invalid_turns": invalid}
