"""One line per step and per validation, above a progress bar if there is a terminal."""

import sys
import time
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from easyr1.messages import log
from easyr1.tracking.loggers.base import Logger, Run

STEP_FIELDS = {
    "reward/overall": "reward {:.3f}",
    "reward/accuracy": "accuracy {:.3f}",
    "response_length/mean": "length {:.1f}",
    "actor/entropy": "entropy {:.3f}",
    "actor/kl_loss": "kl {:.2g}",
    "actor/grad_norm": "grad {:.3g}",
    "timing_s/step": "{:.1f} s",
}


class ConsoleLogger(Logger):
    def __init__(self, run: Run, state: dict[str, Any]) -> None:
        self.total = run.total_steps
        self.arrivals = deque([(run.resumed_step or 0, time.monotonic())], maxlen=20)
        self.status = ""
        self.cleanup = ExitStack()
        self.bar = self.cleanup.enter_context(
            tqdm(
                total=self.total,
                initial=run.resumed_step or 0,
                bar_format="step {n}/{total} |{bar:20}| {desc}",
                disable=not sys.stderr.isatty(),
                dynamic_ncols=True,
                leave=False,
            )
        )
        if not self.bar.disable:  # messages go above the bar, not through it
            self.cleanup.enter_context(logging_redirect_tqdm([log] if log.handlers else None))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        fields = [form.format(metrics[name]) for name, form in STEP_FIELDS.items() if name in metrics]
        if step > self.arrivals[-1][0] and fields:
            self.arrivals.append((step, time.monotonic()))
            fields[0] += _count(metrics, "rollout/", only_if_short=True)
            time_left = [f"{self._time_left()} left"] if step < self.total else []
            self._say(f"step {step:>{len(str(self.total))}}/{self.total}", *fields, *time_left)
            self.bar.n, self.status = step, "  ".join([fields[0], *time_left])
        else:
            self.arrivals[-1] = (self.arrivals[-1][0], time.monotonic())  # start-up is no guide to a step's time
        if "val/reward_score" in metrics:
            self._say(f"validation at step {step}", *_validation_fields(metrics))
        self.progress("")

    def progress(self, text: str) -> None:
        self.bar.set_description_str("  ".join(filter(None, [self.status, text])))

    def close(self, failed: bool) -> None:
        self.cleanup.close()

    def _time_left(self) -> str:
        (first, then), (last, now) = self.arrivals[0], self.arrivals[-1]
        return tqdm.format_interval((now - then) / (last - first) * (self.total - last))

    def _say(self, *fields: str) -> None:
        tqdm.write("  ".join(fields), file=sys.stdout)
        sys.stdout.flush()


def _validation_fields(metrics: Mapping[str, float]) -> list[str]:
    labels = {"val/reward_score": "reward", "val/accuracy_reward": "accuracy"}
    widest = max((int(name[9:]) for name in metrics if name.startswith("val/pass@") and name[9:].isdigit()), default=1)
    if widest > 1:
        labels[f"val/pass@{widest}"] = f"pass@{widest}"
    for name in metrics:
        if name.startswith("val/") and (of_set := name[4:]).endswith("/reward_score"):
            labels[name] = of_set.removesuffix("/reward_score")
    return [
        f"{label} {metrics[name]:.3f}"
        + (f" +/- {error:.3f}" if (error := metrics.get(f"{name}_stderr")) else "")
        + (_count(metrics, name.removesuffix("reward_score")) if name.endswith("/reward_score") else "")
        for name, label in labels.items()
        if name in metrics
    ]


def _count(metrics: Mapping[str, float], prefix: str, only_if_short: bool = False) -> str:
    scored, responses = (metrics.get(prefix + name) for name in ("scored_responses", "responses"))
    if responses is None or (only_if_short and scored == responses):
        return ""
    return f" ({scored:.0f} of {responses:.0f} scored)"
