"""What a logger is told, and what it may do."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from easyr1.messages import warn_once
from easyr1.tracking.files import Attic
from easyr1.tracking.samples import Sample


@dataclass(frozen=True)
class Run:
    project: str
    name: str
    config: dict[str, Any]  # resolved and nested, without secrets
    folder: Path
    attic: Attic
    total_steps: int
    resumed_step: int | None


class Logger:
    """Any method may raise: the tracker reports it and goes on."""

    def __init__(self, run: Run, state: dict[str, Any]) -> None:
        """What a logger puts in `state` goes into checkpoints, as JSON, and comes back on resuming."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        pass

    def log_samples(self, step: int, name: str, samples: list[Sample]) -> None:
        """Validation samples of the set `name`."""

    def progress(self, text: str) -> None:
        pass

    def close(self, failed: bool) -> None:
        pass


def steps_already_sent(service: str, run: Run, last_sent: float | None) -> range:
    """The steps that a service got after the checkpoint was saved. It cannot take them back, so they are not resent."""
    steps = range((run.resumed_step or 0) + 1, int(last_sent or 0) + 1)
    if steps:
        warn_once(f"{service} already has the steps up to {steps[-1]} and keeps their first values.")
    return steps


def as_text(sample: Sample) -> str:
    """The group's first response, laid out as in EasyR1's `generations.log`."""
    response = sample["responses"][0]
    return (
        f"[prompt] {sample['prompt']}\n[output] {response['text']}\n"
        f"[ground_truth] {sample['answer']}\n[score] {response['scores']['overall']}\n"
    )
