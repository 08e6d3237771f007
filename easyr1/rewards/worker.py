"""The scoring process. It calls the reward function in its main thread, where alarm signals work.

The trainer sends a list of `(seed, pickled input)`. The replies are:

    {"outcomes": [(index, outcome), ...]}       once for a batch function, once per input for a sequential one
    {"batch_error": traceback}                  a batch function raised
    {"contract_error": text, "index": index}    the function returned something that is not a score
"""

import asyncio
import dataclasses
import inspect
import pickle
import random
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import numpy as np
import psutil

from easyr1.messages import UserError
from easyr1.plugins import Script, explain
from easyr1.rewards.conventions import RewardFunction, adapt
from easyr1.rewards.scores import ContractError, read_batch, read_score
from easyr1.supervisor.child import TrainerConnection


def serve(trainer: TrainerConnection) -> None:
    """Load the reward function, then score until the trainer disconnects."""
    loop = asyncio.new_event_loop()  # one for all calls, since async clients bind to the first loop that they meet
    asyncio.set_event_loop(loop)
    _seed_generators(0)
    reward = trainer.load_script(_prepare)
    trainer.send_ready(
        reward_type=reward.reward_type,
        convention=reward.convention,
        needs_ids=reward.needs_ids,
        warning=reward.warning,
        is_stateless=reward.is_stateless,
        memory_bytes=psutil.Process().memory_info().rss,
    )
    while True:
        coroutines = []
        for call in _calls_for(trainer.receive(), reward, trainer):
            coroutine = call.begin()
            if coroutine is not None:
                coroutines.append(coroutine)
        if coroutines:
            loop.run_until_complete(asyncio.gather(*map(loop.create_task, coroutines)))


def _prepare(
    plugin: Script, kwargs: dict[str, Any], reward_type: str | None, convention: str, load_media: bool | None
) -> RewardFunction:
    reward_type = reward_type or getattr(plugin.module(), "REWARD_TYPE", None)
    if reward_type not in (None, "batch", "sequential"):
        raise UserError(f"{plugin.key}: {plugin.path} sets REWARD_TYPE to {reward_type!r}. Use batch or sequential.")
    reward = adapt(plugin, kwargs, reward_type, convention)
    reward = dataclasses.replace(reward, is_stateless=getattr(plugin.module(), "STATELESS", False) is True)
    if not (getattr(plugin.module(), "LOAD_MEDIA", False) if load_media is None else load_media):
        return reward
    if reward.convention == "pair":
        raise UserError(f"{plugin.key}: {plugin.name} takes two texts, so it has no place for media. Unset load_media.")
    from easyr1.rewards.media import given_media  # only then does this process import Pillow

    return dataclasses.replace(reward, call=given_media(reward.call))


def _calls_for(
    requests: list[tuple[int, bytes]], reward: RewardFunction, trainer: TrainerConnection
) -> list["_FunctionCall"]:
    seeds = [seed for seed, _ in requests]
    inputs = [pickle.loads(pickled_input) for _, pickled_input in requests]
    if reward.reward_type == "batch":
        return [_FunctionCall(trainer, reward.call, inputs, hash(tuple(seeds)), index=None)]
    return [
        _FunctionCall(trainer, reward.call, reward_input, seeds[index], index)
        for index, reward_input in enumerate(inputs)
    ]


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


class _FunctionCall:
    """One call of the reward function, which sends one reply.

    The argument is the list of all inputs if `index` is None, and otherwise the one input at `index`.
    """

    def __init__(
        self, trainer: TrainerConnection, function: Callable[[Any], Any], argument: Any, seed: int, index: int | None
    ) -> None:
        self.trainer = trainer
        self.function = function
        self.argument = argument
        self.seed = seed
        self.index = index
        self.batch_size = len(argument)  # taken now, since the function may change its list

    def begin(self) -> Coroutine[Any, Any, None] | None:
        """Call the function and send the reply. For an async function, return the coroutine that will send it."""
        _seed_generators(self.seed)
        try:
            result = self.function(self.argument)
            if inspect.isawaitable(result):
                return self._finish(result)
            reply = self._reply_for_result(result)
        except BaseException as error:  # also `sys.exit`, and math-verify's timeout
            reply = self._reply_for_error(error)
        self.trainer.send(reply)
        return None

    async def _finish(self, result: Awaitable[Any]) -> None:
        _seed_generators(self.seed)  # again, since the body of an async function only starts now
        try:
            reply = self._reply_for_result(await result)
        except BaseException as error:
            reply = self._reply_for_error(error)
        self.trainer.send(reply)

    def _reply_for_result(self, result: Any) -> dict[str, Any]:
        if self.index is None:
            return {"outcomes": list(enumerate(read_batch(result, self.batch_size)))}
        return {"outcomes": [(self.index, read_score(result, self.index))]}

    def _reply_for_error(self, error: BaseException) -> dict[str, Any]:
        if isinstance(error, ContractError):
            return {"contract_error": str(error), "index": error.index}
        if self.index is None:
            return {"batch_error": explain(error)}
        return {"outcomes": [(self.index, explain(error))]}
