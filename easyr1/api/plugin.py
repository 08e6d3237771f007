"""The base class of a plugin, and what its methods are given."""

from collections.abc import Awaitable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from easyr1.algorithms.losses import LossInputs
from easyr1.api.view import View


@dataclass(frozen=True)
class Step:
    """Where the run is, and the randomness for one call."""

    number: int  # from 1
    total: int
    seed: int  # another for each method, step and prompt, and the same in a resumed run

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)


@dataclass(eq=False, slots=True)  # with slots, a misspelt assignment is an error
class Response:
    """A sampled response. Every array is [tokens]."""

    prompt: View  # that it is trained under. At first it is the one that it was generated from.
    text: str
    tokens: np.ndarray  # its ids, with the end-of-sequence token if one was sampled
    is_truncated: bool  # it was cut off at the length limit
    scores: dict[str, float]  # the reward's
    forced: int = 0  # how many of its first tokens were given as a prefix
    values: dict[str, Any] = field(default_factory=dict)  # numbers or arrays for later methods. Their means are logged.
    # `select` and `advantages` get this one.
    advantages: Any = None
    # Only `advantages` gets these. They are the actor's, before the step's updates.
    old_log_probs: Any = None
    entropy: Any = None
    views: dict[str, np.ndarray] = field(default_factory=dict)  # the log-probs under each view

    @property
    def reward(self) -> float:
        """The `overall` score, from which the advantages are computed."""
        return self.scores["overall"]

    @reward.setter
    def reward(self, value: float) -> None:
        self.scores["overall"] = value


class RolloutPolicy(Protocol):
    """The model that is being trained, as `Plugin.rollout` samples from it."""

    n: int  # `worker.rollout.n`

    def generate(
        self,
        prompt: View,
        n: int | None = None,
        *,
        prefix: str = "",
        temperature: float | None = None,
        max_tokens: int | None = None,
        grade: bool = True,
    ) -> Awaitable[list[Response]]:
        """Start sampling `n` responses, which begin with `prefix`. Await the result when you need it.

        The defaults are the run's. With `grade`, the row's reward scores them, and any without a score are dropped.
        """


@dataclass(frozen=True, eq=False)
class PolicyLossInputs(LossInputs):
    """A micro-batch of whole responses, end to end. Every tensor is [tokens]."""

    policy_loss: Tensor  # the loss of `worker.actor.loss_type`, with any importance correction
    entropy: Tensor  # over the vocabulary, with a gradient
    views: dict[str, Tensor]  # the log-probs under each view
    values: dict[str, Tensor]  # each response's `values`, and 0 where it has none of that name


class Plugin:
    """Subclass this, and write only the methods that you need. A step calls them in the order in which they stand here.

    The class is created with `algorithm.plugin_kwargs`.
    """

    # If true, the loss gets the views' log-probs under the present weights, with a gradient.
    views_have_gradient = False

    def row_weight(self, row_id: str, row: dict[str, Any], step: Step) -> float:
        """The chance, from 0 to 1, that a row is used when its turn comes."""
        raise NotImplementedError

    async def rollout(self, prompt: View, policy: RolloutPolicy, step: Step) -> list[Response]:
        """Generate one group, and return the responses to train on."""
        raise NotImplementedError

    def select(self, groups: list[list[Response]], step: Step) -> list[Response]:
        """The responses to train on, in order. It may leave some out and repeat others."""
        raise NotImplementedError

    def views(self, prompt: View, step: Step) -> dict[str, View]:
        """Other prompts, by name, under which a group's responses are scored too."""
        raise NotImplementedError

    def advantages(self, groups: list[list[Response]], step: Step) -> None:
        """Change the `advantages` or the `values` of the selected responses, in place."""
        raise NotImplementedError

    def loss(self, inputs: PolicyLossInputs, step: Step) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """Each token's loss, and optionally metrics. The trainer averages it, and adds its KL and entropy terms."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold, as JSON. Only `select`, `views` and `advantages` may change it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what `state_dict` returned."""
