"""The last finished step, held ready to be saved whatever becomes of the next one."""

import copy
from typing import Any, Literal

from easyr1.checkpoint.run_folder import Best
from easyr1.methods.protocol import CheckpointPart, FileWriter, KeepsFiles
from easyr1.tracking.score_means import LowestScores
from easyr1.tracking.tracker import Tracker
from easyr1.training.resuming import Start
from easyr1.training.saving import Saver

SaveReason = Literal["last", "asked", "automatic"]


class Progress:
    """A copy of every part's state at the end of the last finished step, and whether that step has been validated."""

    def __init__(
        self,
        saver: Saver,
        parts: list[CheckpointPart],
        tracker: Tracker,
        facts: dict[str, Any],
        write_rows: FileWriter,
        lowest_scores: LowestScores,
    ) -> None:
        """`facts` go into every checkpoint as they are, and so does the file of `write_rows`."""
        self.saver, self.parts, self.tracker, self.facts = saver, parts, tracker, facts
        self.write_rows, self.lowest_scores = write_rows, lowest_scores
        self.finish(0)

    def resume(self, start: Start) -> None:
        state, saver = start.state, self.saver
        for part in self.parts:
            if part.key in state:
                part.owner.load_state_dict(state[part.key])
                if isinstance(part.owner, KeepsFiles):
                    part.owner.read(start.checkpoint.path)
        self.finish(start.checkpoint.step)
        self.validated, self.score = state.get("validated", False), state.get("score")
        self.lowest_scores.lowest = dict(state.get("lowest_scores", {}))
        saver.best = Best(**state["best"]) if state.get("best") else None
        saver.validations_since_best = state.get("validations_since_best", 0)
        saver.former_bests, saver.automatic_steps = state.get("former_bests", []), state.get("automatic_steps", [])
        saver.last_step, saver.last_path = self.step, start.checkpoint.path
        if start.in_place and state and not saver.trainer.val_only:  # a kill may have come before either of these
            saver.folder.write_tracker(self.step, saver.best)
        if saver.trainer.export_every_save and start.in_place and state:
            saver.export_last()

    def finish(self, step: int) -> None:
        """Mark a step as finished, and copy the state that a checkpoint of it would hold."""
        self.step, self.validated, self.score = step, False, None
        self._updates = self.saver.workers.updates
        self._state = copy.deepcopy({part.key: part.owner.state_dict() for part in self.parts})
        self._writers = [part.owner.writer() for part in self.parts if isinstance(part.owner, KeepsFiles)]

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
        state = self._state | self.facts | self._validation() | {"tracker": self.tracker.state_dict()}
        writers = [*self._writers, self.write_rows]
        self.saver.save(
            self.step, state | {"is_last": reason == "last"}, self.score, writers, prune, reason == "automatic"
        )

    def rescue(self, prune: bool) -> None:
        """Save on the way out, unless an unfinished step has moved the weights: those belong to no step."""
        workers = self.saver.workers
        if workers.executor.broken:
            return self.saver.wait_briefly()
        if self.step > self.saver.last_step and not self.weights_have_moved:
            self.save(prune=prune)
        self.saver.wait()
