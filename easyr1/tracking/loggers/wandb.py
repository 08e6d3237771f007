"""Weights & Biases: online if there is an API key and the server answers, else offline."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import wandb

from easyr1.config.credentials import scrubbed_argument
from easyr1.messages import log, warn_once
from easyr1.tracking.loggers.base import Logger, RunInfo, steps_already_sent
from easyr1.tracking.samples import GroupSample, thumbnails

# Without the timeout, a server that has gone away keeps a finished run, and its GPUs, for ever.
SETTINGS: dict[str, Any] = {"silent": True, "console": "off", "finish_timeout": 120, "finish_timeout_raises": True}


class WandbLogger(Logger):
    def __init__(self, run: RunInfo, state: dict[str, Any]) -> None:
        folder = os.environ.get("WANDB_DIR") or str(run.folder)
        self.sends_images = run.config["trainer"]["log_images"]
        mode = wandb.setup(wandb.Settings(silent=True)).settings.mode
        offline_advice = f"so it logs offline. `wandb sync` uploads the runs in {folder}/wandb later."
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            mode = "offline"
            warn_once(f"wandb has no API key (set WANDB_API_KEY, or run `wandb login`), {offline_advice}")

        @_scrubbed_command_line()
        def start(mode: Any) -> Any:
            return wandb.init(
                project=run.project,
                name=run.name,
                config=run.config,
                dir=folder,
                mode=mode,
                id=state.get("id"),
                resume="allow" if state else None,
                allow_val_change=True,
                reinit="create_new",
                settings=wandb.Settings(**SETTINGS),
            )

        try:
            self.run = start(mode)
        except wandb.errors.CommError as error:
            warn_once(f"wandb cannot use its server ({error}), {offline_advice}")
            self.run = start("offline")
        state["id"] = self.run.id
        # With wandb's own step, a row either waits for the next one, and is lost in a kill, or takes no more values.
        self.run.define_metric("*", step_metric="step")
        self.already_sent = steps_already_sent("wandb", run, self.run.summary.get("step"))
        if not (self.run.offline or self.run.disabled):
            log.info(f"wandb: {self.run.url}")

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        if step not in self.already_sent:
            self.run.log({**metrics, "step": step})

    def log_samples(self, step: int, name: str, samples: list[GroupSample]) -> None:
        table = wandb.Table(columns=["step", "prompt", "output", "ground_truth", "score"])
        for sample in samples:
            response = sample["responses"][0]
            table.add_data(step, sample["prompt"], response["text"], sample["answer"], response["scores"]["overall"])
        if self.sends_images:
            table.add_column("images", [[wandb.Image(image) for image in thumbnails(sample)] for sample in samples])
        self.log(step, {f"val/generations/{name}": table})

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


@contextmanager
def _scrubbed_command_line() -> Iterator[None]:
    """Hide the secrets in `sys.argv`, which wandb records when a run starts."""
    arguments, sys.argv = sys.argv, [scrubbed_argument(argument) for argument in sys.argv]
    try:
        yield
    finally:
        sys.argv = arguments
