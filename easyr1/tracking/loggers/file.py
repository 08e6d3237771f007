"""`generations.log`. The metrics and the config are written whatever the loggers, since the report reads them."""

from typing import Any

from easyr1.tracking.files import append, encode
from easyr1.tracking.loggers.base import Logger, Run, as_text
from easyr1.tracking.samples import Sample

GENERATIONS_FILE = "generations.log"


class FileLogger(Logger):
    def __init__(self, run: Run, state: dict[str, Any]) -> None:
        self.path = run.folder / GENERATIONS_FILE
        # EasyR1's layout names no steps, so the state holds where each one ends.
        size = self.path.stat().st_size if self.path.exists() else 0
        known = state.get("ends", {"-1": size})
        self.ends = state["ends"] = {s: min(end, size) for s, end in known.items() if int(s) <= (run.resumed_step or 0)}
        run.attic.take_tail(self.path, max(self.ends.values()))
        self.written_before = set(self.ends)

    def log_samples(self, step: int, name: str, samples: list[Sample]) -> None:
        if str(step) not in self.written_before:
            append(self.path, encode("".join(as_text(sample) + "\n" for sample in samples)))
            self.ends[str(step)] = self.path.stat().st_size
