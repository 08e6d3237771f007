"""The records that travel from the dataset to the gradient. Arrays are never padded."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

MediaKind = Literal["image", "video"]
FinishReason = Literal["stop", "length"]
Message = dict[str, Any]  # {"role": ..., "content": [{"type": "text", "text": ...}, {"type": "image"}, ...]}


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True)
class MediaShape:
    """All that decides a medium's tokens and positions. It is known from the file's header."""

    kind: MediaKind
    size: Size  # as the model sees it
    timestamps: tuple[float, ...] = (0.0,)  # seconds, one per frame
    duration: float = 0.0  # seconds of video that the frames stand for

    @property
    def frames(self) -> int:
        return len(self.timestamps)


@dataclass(frozen=True)
class MediaRef:
    """Where a medium is stored, and the shape it will be decoded to."""

    source: Any  # only `easyr1.data` looks inside
    original_size: Size
    shape: MediaShape


class Pixels(Protocol):
    """A handle on decoded pixels, which live for as long as some record holds the handle."""

    def get(self) -> np.ndarray:
        """uint8 [frames, height, width, 3], read-only."""


@dataclass(frozen=True)
class LocalPixels:
    array: np.ndarray

    def get(self) -> np.ndarray:
        return self.array


@dataclass(frozen=True)
class Medium:
    """A decoded and resized image or video."""

    digest: str  # of the pixels and the shape
    original_size: Size
    shape: MediaShape
    pixels: Pixels


@dataclass(frozen=True)
class Task:
    """A dataset row."""

    id: str  # unique in the run, and unchanged when the files move
    location: str  # for messages, such as "train.jsonl line 7"
    messages: list[Message]
    media: tuple[MediaRef, ...]  # in the order of their markers
    answer: Any
    columns: dict[str, Any]  # the whole row, less embedded media bytes


@dataclass(frozen=True, eq=False)
class Prompt:
    text: str  # after the chat template, one placeholder per medium
    ids: np.ndarray  # int64 [tokens], placeholders expanded
    positions: np.ndarray  # int64 [axes, tokens]: three axes for M-RoPE, else one
    media: tuple[Medium, ...] = ()


@dataclass(frozen=True, eq=False)
class Turn:
    """One sampled response."""

    prompt: Prompt
    ids: np.ndarray  # int64 [tokens], with the end-of-sequence token if one was sampled
    log_probs: np.ndarray  # float32 [tokens], under the distribution that the engine sampled from
    finish_reason: FinishReason
    policy_version: int
    text: str = ""


@dataclass(eq=False)
class Episode:
    """One attempt at a task."""

    turns: list[Turn]
    scores: dict[str, float] = field(default_factory=dict)
    advantage: float | None = None  # mean over its tokens, once assigned

    @property
    def reward(self) -> float:
        return self.scores["overall"]


@dataclass(eq=False)
class Group:
    """A task and the attempts at it that could be scored."""

    task: Task
    episodes: list[Episode]
    greedy_reward: float | None = None  # ReMax's baseline

    @property
    def prompt(self) -> Prompt:
        return self.episodes[0].turns[0].prompt


@dataclass(eq=False)
class Branch:
    """A response as the learner sees it. Every array is [tokens]."""

    ids: np.ndarray
    engine_log_probs: np.ndarray
    advantages: np.ndarray | None = None
    old_log_probs: np.ndarray | None = None  # None: the weights have not moved since sampling
    engine_gap: np.ndarray | None = None  # pre-update log-prob on the engine's distribution, minus the engine's
    ref_log_probs: np.ndarray | None = None
    full_kl: np.ndarray | None = None  # from the reference, over the whole vocabulary


@dataclass(eq=False)
class Trunk:
    """A prompt and the responses that share it."""

    prompt: Prompt
    branches: list[Branch]

    @property
    def tokens(self) -> int:
        return len(self.prompt.ids) + sum(len(branch.ids) for branch in self.branches)
