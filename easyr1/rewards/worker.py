"""A scoring process: it loads the script and calls the function in its main thread, where alarm signals work.

Requests arrive pickled, and replies leave as lines of JSON, on a socket that the script's prints cannot reach.
"""

import asyncio
import inspect
import json
import os
import pickle
import random
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from easyr1.messages import UserError
from easyr1.plugins import Plugin, explain
from easyr1.rewards.conventions import Adapted, adapt
from easyr1.rewards.scores import ContractError, read_batch, read_score

Reply = dict[str, Any]


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    channel, pid = socket.socket(fileno=descriptor), os.getpid()
    requests = channel.makefile("rb")

    def send(reply: Reply) -> None:
        if os.getpid() != pid:  # a fork of the script's that returned to us
            os._exit(0)
        channel.sendall(json.dumps(reply).encode() + b"\n")

    loop = asyncio.new_event_loop()  # one for all calls, since clients bind to the first loop they meet
    asyncio.set_event_loop(loop)
    _seed(0)
    try:
        try:
            adapted = _load(*pickle.load(requests))
        except UserError as error:
            return send({"refused": str(error)})
        function, reward_type = adapted.function, adapted.reward_type
        send({name: value for name, value in vars(adapted).items() if name != "function"})
        while True:
            seeds, pickles = pickle.load(requests)
            inputs = [pickle.loads(data) for data in pickles]
            if reward_type == "batch":
                calls = [_Call(function, inputs, hash(tuple(seeds)), None)]
            else:
                calls = [_Call(function, one, seeds[index], index) for index, one in enumerate(inputs)]
            if waiting := [rest for call in calls if (rest := call.begin(send))]:
                loop.run_until_complete(asyncio.gather(*map(loop.create_task, waiting)))
    except (EOFError, ConnectionError):
        return None  # the trainer is done; a normal exit flushes the script's files


def _load(plugin: Plugin, kwargs: dict[str, Any], reward_type: str | None, convention: str) -> Adapted:
    module = plugin.module(own_process=True)
    reward_type = reward_type or getattr(module, "REWARD_TYPE", None)
    if reward_type not in (None, "batch", "sequential"):
        raise UserError(f"{plugin.key}: {plugin.path} sets REWARD_TYPE to {reward_type!r}. Use batch or sequential.")
    return adapt(plugin, kwargs, reward_type, convention)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


class _Call:
    """One call of the function: on a list (`index` is None), or on the response at `index`."""

    def __init__(self, function: Callable[[Any], Any], argument: Any, seed: int, index: int | None) -> None:
        self.function, self.argument, self.seed, self.index = function, argument, seed, index
        self.size = len(argument)  # now, since the function may change its list

    def begin(self, send: Callable[[Reply], None]) -> Any:
        """Send the reply, or return a coroutine that will."""
        _seed(self.seed)
        try:
            result = self.function(self.argument)
            if inspect.isawaitable(result):
                return self._finish(result, send)
            reply = self._returned(result)
        except BaseException as error:
            reply = self._raised(error)
        return send(reply)

    async def _finish(self, result: Awaitable[Any], send: Callable[[Reply], None]) -> None:
        _seed(self.seed)
        try:
            reply = self._returned(await result)
        except BaseException as error:
            reply = self._raised(error)
        send(reply)

    def _returned(self, result: Any) -> Reply:
        if self.index is None:
            return {"outcomes": list(enumerate(read_batch(result, self.size)))}
        return {"outcomes": [(self.index, read_score(result, self.index))]}

    def _raised(self, error: BaseException) -> Reply:
        if isinstance(error, ContractError):
            return {"contract": str(error), "index": error.index}
        return {"raised": explain(error)} if self.index is None else {"outcomes": [(self.index, explain(error))]}
