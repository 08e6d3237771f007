"""The interface of a logger, and running the configured ones so that none of them can end the run."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from easyr1.messages import warn_once
from easyr1.tracking.files import LogArchive
from easyr1.tracking.samples import GroupSample

MAX_FAILURES = 3  # in a row, before a logger is turned off. Each can cost a network timeout.


@dataclass(frozen=True)
class RunInfo:
    """What a logger is told about the run when it starts."""

    project: str
    name: str
    config: dict[str, Any]  # resolved and nested, without secrets
    folder: Path
    archive: LogArchive
    total_steps: int
    resumed_step: int | None


class Logger:
    """A destination for metrics and samples. Any method may raise: the tracker warns and goes on."""

    def __init__(self, run: RunInfo, state: dict[str, Any]) -> None:
        """Start logging. What a logger puts in `state` goes into checkpoints, as JSON, and comes back on resuming."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Send a step's metrics. It may be called more than once for a step."""

    def log_samples(self, step: int, name: str, samples: list[GroupSample]) -> None:
        """Send samples of the validation set `name`."""

    def progress(self, text: str) -> None:
        """Show what the run is doing now."""

    def close(self, failed: bool) -> None:
        """Finish. `failed` says that the run ended with an exception."""


def steps_already_sent(service: str, run: RunInfo, last_sent: float | None) -> range:
    """The steps that a service got after the checkpoint was saved. It cannot take them back, so they are not resent."""
    steps = range((run.resumed_step or 0) + 1, int(last_sent or 0) + 1)
    if steps:
        warn_once(f"{service} already has the steps up to {steps[-1]} and keeps their first values.")
    return steps


def as_text(sample: GroupSample) -> str:
    """The group's first response, laid out as in EasyR1's `generations.log`."""
    response = sample["responses"][0]
    return (
        f"[prompt] {sample['prompt']}\n[output] {response['text']}\n"
        f"[ground_truth] {sample['answer']}\n[score] {response['scores']['overall']}\n"
    )


class GuardedLoggers:
    """The loggers in `trainer.logger`. The name `wandb` stands for the class `WandbLogger` in `loggers/wandb.py`."""

    def __init__(self, names: Iterable[str], run: RunInfo, states: dict[str, dict[str, Any]]) -> None:
        self.active: dict[str, Logger] = {}
        self.failures: dict[str, int] = {}
        for name in dict.fromkeys(names):
            try:
                module = importlib.import_module(f"easyr1.tracking.loggers.{name}")
                self.active[name] = getattr(module, f"{name.capitalize()}Logger")(run, states.setdefault(name, {}))
            except Exception as error:
                if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == name:
                    package = "wandb" if name == "wandb" else f'"easyr1[{name}]"'
                    warn_once(
                        f"trainer.logger: {name} is not installed, so it gets nothing. Run: pip install {package}"
                    )
                else:
                    warn_once(f"trainer.logger: {name} could not start, so it gets nothing. {_describe(error)}")

    def call(self, action: Callable[[Logger], None], count_success: bool = False) -> None:
        """Apply `action` to every logger that is still on, and turn an exception into a warning.

        With `count_success`, a success resets the logger's count of failures. That is for sending metrics only, since
        most other calls do nothing in most loggers, and so prove nothing.
        """
        for name, logger in self.active.items():
            if self.failures.get(name, 0) >= MAX_FAILURES:
                continue
            try:
                action(logger)
                if count_success:
                    self.failures[name] = 0
            except Exception as error:
                self.failures[name] = self.failures.get(name, 0) + 1
                warn_once(f"The {name} logger failed. Training continues. {_describe(error)}", topic=f"logger {name}")
                if self.failures[name] == MAX_FAILURES:
                    warn_once(f"The {name} logger failed {MAX_FAILURES} times in a row and is now off.")

    def close(self, failed: bool) -> None:
        self.failures.clear()
        self.call(lambda logger: logger.close(failed))
        self.active.clear()


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
