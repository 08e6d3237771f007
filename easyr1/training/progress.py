"""The last finished step, held ready to be saved whatever becomes of the next one."""

import copy
from typing import Any, Protocol

from easyr1.checkpoint.run_folder import Best
from easyr1.training.resuming import Start
from easyr1.training.saving import Saver


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Progress:
    def __init__(self, saver: Saver, parts: dict[str, Stateful], tracker: Any, fingerprints: dict[str, str]) -> None:
        self.saver, self.parts, self.tracker, self.fingerprints = saver, parts, tracker, fingerprints
        self.finish(0)

    def resume(self, start: Start) -> None:
        state, saver = start.state, self.saver
        for name in self.parts.keys() & state.keys():
            self.parts[name].load_state_dict(state[name])
        self.finish(start.checkpoint.step)
        self.validated, self.score = state.get("validated", False), state.get("score")
        saver.best = Best(**state["best"]) if state.get("best") else None
        saver.last_step, saver.last_path = self.step, start.checkpoint.path

    def finish(self, step: int) -> None:
        self.step, self.validated, self.score = step, False, None
        self._weights_version = self.saver.workers.version
        self._state = copy.deepcopy({name: part.state_dict() for name, part in self.parts.items()})

    def record_validation(self, score: float | None) -> None:
        self.validated, self.score = True, score
        if 0 < self.step == self.saver.last_step:  # it was saved before its validation could finish
            self.saver.consider(self.step, score)

    def save_is_due(self, last: bool) -> bool:
        self.saver.raise_if_failed()
        return self.step > self.saver.last_step and (last or self.saver.is_due(self.step))

    def save(self, prune: bool = True) -> None:
        facts = {"validated": self.validated, "score": self.score, "fingerprints": self.fingerprints}
        self.saver.save(self.step, self._state | facts | {"tracker": self.tracker.state_dict()}, self.score, prune)

    def rescue(self, prune: bool) -> None:
        """On the way out. Weights that an unfinished step has already moved belong to no step, and are not saved."""
        workers = self.saver.workers
        if workers.executor.broken:
            return self.saver.wait_briefly()
        if self.step > self.saver.last_step and workers.version == self._weights_version:
            self.save(prune)
        self.saver.wait()
