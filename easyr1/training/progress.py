"""The last finished step, held ready to be saved whatever becomes of the next one."""

import copy
from dataclasses import replace
from typing import Any, Literal

from easyr1.checkpoint.state import TrainerState
from easyr1.methods.protocol import FileWriter, Method
from easyr1.tracking.metrics import LowestScores
from easyr1.tracking.tracker import Tracker
from easyr1.training.gap_guard import GapGuard
from easyr1.training.resuming import Start
from easyr1.training.rollout.sampler import GroupSource
from easyr1.training.saving import Saver

SaveReason = Literal["last", "asked", "automatic"]


class Progress:
    """A copy of every part's state at the end of the last finished step, and whether that step has been validated."""

    def __init__(
        self,
        saver: Saver,
        source: GroupSource,
        method: Method,
        gap_guard: GapGuard,
        tracker: Tracker,
        lowest_scores: LowestScores,
        of_the_run: TrainerState,
        write_rows: FileWriter,
    ) -> None:
        """Every checkpoint gets the fields of `of_the_run` that no step changes, and the file of `write_rows`."""
        self.saver, self.source, self.method, self.gap_guard = saver, source, method, gap_guard
        self.tracker, self.lowest_scores = tracker, lowest_scores
        self.of_the_run, self.write_rows = of_the_run, write_rows
        self.finish(0)

    def resume(self, start: Start) -> dict[str, bool]:
        """Give every part its state. Returns whether the checkpoint had each, by its name in messages."""
        state, saver, path = start.state, self.saver, start.checkpoint.path
        found = {"data position": state.sampler is not None, "KL and estimator state": state.algorithm is not None}
        if state.sampler:
            self.source.load_state_dict(state.sampler)
            self.source.read_files(path)
        if state.algorithm:
            self.method.load_state_dict(state.algorithm)
        found |= self.method.read_files(path)
        self.gap_guard.strikes = state.gap_strikes
        self.finish(start.checkpoint.step)
        self.validated, self.score = state.validated, state.score
        self.lowest_scores.lowest = dict(state.lowest_scores)
        saver.best, saver.validations_since_best = state.best, state.validations_since_best
        saver.former_bests, saver.automatic_steps = state.former_bests, state.automatic_steps
        saver.last_step, saver.last_path = self.step, path
        if start.in_place and start.checkpoint.state:  # a kill may have come before either of these
            if not saver.trainer.val_only:
                saver.folder.write_tracker(self.step, saver.best)
            if saver.trainer.export_every_save:
                saver.export_last()
        return found

    def finish(self, step: int) -> None:
        """Mark a step as finished, and copy the state that a checkpoint of it would hold."""
        self.step, self.validated, self.score = step, False, None
        self._updates, self._strikes = self.saver.workers.updates, self.gap_guard.strikes
        self._sampler, self._algorithm = copy.deepcopy((self.source.state_dict(), self.method.state_dict()))
        self._writers = [*self.source.file_writers(), *self.method.file_writers(), self.write_rows]

    def record_validation(self, score: float | None) -> None:
        self.validated, self.score = True, score
        self.saver.count_validation(self.step, score)
        if 0 < self.step == self.saver.last_step and not self.saver.trainer.val_only:
            self.saver.add_validation(self._validation(), score)  # it was saved before its validation could finish

    def _validation(self) -> dict[str, Any]:
        return {
            "validated": self.validated,
            "score": self.score,
            "lowest_scores": dict(self.lowest_scores.lowest),
            "validations_since_best": self.saver.validations_since_best,
        }

    @property
    def weights_have_moved(self) -> bool:
        """Whether the step under way has taken an optimizer step. Then it must finish, or nothing can be saved."""
        return self.saver.workers.updates != self._updates

    def why_save(self, is_last: bool) -> SaveReason | None:
        """Why this step is to be saved, or None if it is not. Ask it once per step."""
        saver = self.saver
        saver.raise_if_failed()
        is_overdue = saver.is_overdue()
        if self.step <= saver.last_step:
            return None
        if is_last or saver.has_stalled():
            return "last"
        if saver.is_asked_for(self.step):
            return "asked"
        is_new_best = self.score is not None and saver.beats_best(self.score)
        return "automatic" if is_new_best or is_overdue else None

    def save(self, reason: SaveReason = "asked", prune: bool = True) -> None:
        state = replace(
            self.of_the_run,
            sampler=self._sampler,
            algorithm=self._algorithm,
            tracker=self.tracker.state_dict(),
            gap_strikes=self._strikes,
            is_last=reason == "last",
            **self._validation(),
        )
        self.saver.save(self.step, state, self._writers, prune, is_automatic=reason == "automatic")

    def rescue(self, prune: bool) -> None:
        """Save on the way out, unless an unfinished step has moved the weights: those belong to no step."""
        workers = self.saver.workers
        if workers.executor.broken:
            return self.saver.wait_briefly()
        if self.step > self.saver.last_step and not self.weights_have_moved:
            self.save(prune=prune)
        self.saver.wait()
