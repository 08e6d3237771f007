"""What the trainer asks of a generation engine."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from easyr1.records import FinishReason, Prompt

Weights = Iterable[tuple[str, Tensor]]  # under transformers' names


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = -1
    ignore_eos: bool = False


@dataclass(frozen=True, eq=False)
class Request:
    id: int
    prompt: Prompt
    n: int
    seed: int  # response i is drawn with seed + i
    sampling: Sampling


class Sample(NamedTuple):
    ids: np.ndarray
    log_probs: np.ndarray  # after temperature, banned ids, top-k and top-p
    finish_reason: FinishReason


class Completion(NamedTuple):
    request_id: int
    samples: list[Sample]
    policy_version: int


class Engine(Protocol):
    version: int | None  # of the weights it holds; None before the first sync and while asleep

    @property
    def busy(self) -> bool: ...

    def submit(self, request: Request) -> None: ...

    def step(self) -> list[Completion]:
        """Do a short piece of work, and return the requests that it finished."""

    def abort(self, request_ids: Iterable[int] | None = None) -> None:
        """Drop these requests, or all."""

    def sleep(self) -> None:
        """Give the device's memory back. The weights are lost."""

    def wake(self, weights: Weights, version: int, after_sync: Callable[[], None]) -> None:
        """Take new weights. `after_sync` frees the learner's memory before the engine claims room for its cache."""

    def close(self) -> None: ...
