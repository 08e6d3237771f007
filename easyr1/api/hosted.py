"""The trainer's side of a plugin: creating it, calling it, and naming it in every error. This is not public."""

import inspect
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np

from easyr1.api.plugin import Plugin, Response, Step
from easyr1.config.schema import Config
from easyr1.messages import UserError
from easyr1.plugins import Script, explain
from easyr1.records import Task
from easyr1.seeds import derive_seed

KEY = "algorithm.plugin"
HOOKS = ("row_weight", "rollout", "select", "views", "advantages", "loss")


class HostedPlugin:
    """An instance of the class that `algorithm.plugin` names."""

    def __init__(self, config: Config, script: Script, total_steps: int = 1) -> None:
        self.config, self.total_steps = config, total_steps
        self.name = f"{KEY} ({script.name})"
        kind = script.load()
        if not (isinstance(kind, type) and issubclass(kind, Plugin)):
            raise UserError(f"{self.name} must be a class that inherits from easyr1.api.Plugin.")
        try:
            inspect.signature(kind).bind(**config.algorithm.plugin_kwargs)
        except TypeError as error:
            takes = ", ".join(inspect.signature(kind).parameters) or "none"
            raise UserError(f"{KEY}_kwargs do not fit {script.name}: {error}. It takes {takes}.") from None
        with self.blamed("__init__"):
            self.instance = kind(**config.algorithm.plugin_kwargs)
        self.hooks = [name for name in HOOKS if self._defines(name)]
        self.keeps_state = self._defines("state_dict")
        self._require_coherent()

    def _defines(self, name: str) -> bool:
        return getattr(type(self.instance), name) is not getattr(Plugin, name)

    def _require_coherent(self) -> None:
        hooks, problem = self.hooks, None
        own = [name for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction) if name not in HOOKS]
        if misspelt := [(name, meant) for name in own for meant in HOOKS if name in (f"{meant}s", meant[:-1])]:
            problem = "it has a method `{}`, which is never called. Rename it to `{}`".format(*misspelt[0])
        elif not hooks:
            problem = f"it changes nothing. Give it one of the methods {', '.join(HOOKS)}"
        elif "rollout" in hooks and not inspect.iscoroutinefunction(self.instance.rollout):
            problem = "write `async def rollout`"
        elif "views" in hooks and not {"advantages", "loss"} & {*hooks}:
            problem = "nothing reads its views. Give it an `advantages` or a `loss` method"
        elif self.instance.views_have_gradient and not {"views", "loss"} <= {*hooks}:
            problem = "`views_have_gradient` needs the methods `views` and `loss`"
        elif self.keeps_state != self._defines("load_state_dict"):
            problem = "a resume needs both `state_dict` and `load_state_dict`"
        if problem:
            raise UserError(f"{self.name}: {problem}.")

    def step(self, number: int, *purpose: object) -> Step:
        return Step(number, self.total_steps, derive_seed(self.config.worker.rollout.seed, number, *purpose))

    def call(self, hook: str, *arguments: Any) -> Any:
        with self.blamed(hook):
            return getattr(self.instance, hook)(*arguments)

    @contextmanager
    def blamed(self, hook: str) -> Iterator[None]:
        """Turn an error in the plugin's code into a message that names it."""
        try:
            yield
        except (UserError, MemoryError):
            raise
        except Exception as error:
            if type(error).__name__ == "OutOfMemoryError":  # the memory plan may still make room
                raise
            raise UserError(f"{self.name}: `{hook}` failed.\n{explain(error)}") from None

    def error(self, hook: str, problem: str) -> UserError:
        return UserError(f"{self.name}: `{hook}` {problem}.")

    def row_weight(self, task: Task, step: Step) -> float:
        weight = self.call("row_weight", task.id, task.columns, step)
        if not isinstance(weight, Real | np.bool_) or not 0 <= float(weight) <= 1:
            raise self.error("row_weight", f"gave {weight!r:.80} for {task.location}. Return a number from 0 to 1")
        return float(weight)

    def responses(self, hook: str, result: Any, known: Any) -> list[Response]:
        """What a hook has returned, if that is a list of `known` responses."""
        if not isinstance(result, list | tuple) or not all(isinstance(each, Response) for each in result):
            raise self.error(hook, f"must return one flat list of responses, but gave {result!r:.80}")
        if not all(each in known for each in result):
            raise self.error(hook, "returned a response that it was not given in this call. Change those in place")
        return list(result)

    def scores(self, hook: str, response: Response) -> dict[str, float]:
        scores = response.scores
        if "overall" not in scores or not all(
            isinstance(x, Real | np.bool_) and math.isfinite(x) for x in scores.values()
        ):
            raise self.error(hook, f"left a response with the scores {scores!r:.200}. They need a finite `overall`")
        return {name: float(value) for name, value in scores.items()}

    def per_token(self, hook: str, what: str, value: Any, tokens: int) -> np.ndarray:
        """A number or an array from the plugin, as float32 [tokens]."""
        try:
            array = np.asarray(value, dtype=np.float32)
        except (TypeError, ValueError):
            array = np.array(np.nan)
        if array.shape not in ((), (tokens,)) or not np.isfinite(array).all():
            found = f"the shape {list(array.shape)}" if array.shape not in ((), (tokens,)) else f"{value!r:.80}"
            raise self.error(
                hook,
                f"gave {found} as {what} of a response of {tokens} tokens. Give a finite number, or an array with one "
                "per token",
            )
        return np.full(tokens, array, np.float32)

    def state(self) -> dict[str, Any]:
        """A copy of the plugin's state. It must survive JSON unchanged, or a resumed run would differ."""
        state = self.call("state_dict")
        try:
            stored = json.loads(json.dumps(state, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise self.error("state_dict", f"must return JSON, but {error}") from None
        if not isinstance(state, dict) or stored != state:
            raise self.error("state_dict", "must return a dict of JSON, with text as keys and with lists for tuples")
        return stored

    @contextmanager
    def state_fixed(self, hooks: str) -> Iterator[None]:
        """Refuse a change of state by hooks that are also called for rows which the step does not use."""
        before = self.state()
        yield
        if self.state() != before:
            raise UserError(
                f"{self.name}: {hooks} changed its state, so the result would depend on the number of GPUs. Note what "
                "you need in `response.values`, and change the state in `select` or `advantages`."
            )
