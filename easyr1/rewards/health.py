"""Watches the outcomes of a run, for too many failures and for scores that teach nothing."""

import re
import reprlib
import threading
from collections import deque

from easyr1.messages import UserError, warn_once
from easyr1.rewards.process import Request, ScoringProcess

RECENT_RESPONSES = 512
FEWEST_RESPONSES = 16  # a share of fewer would stop a run on its first mishap
CONSTANT_AFTER = 128

_excerpt = reprlib.Repr()
_excerpt.maxstring = 300


class Health:
    def __init__(self, name: str, max_failure_share: float) -> None:
        self._name, self._max_share = name, max_failure_share
        self._seen = 0
        self._window = RECENT_RESPONSES
        self._failures: deque[int] = deque()  # `_seen` at each recent failure
        self._constant: dict[str, tuple[float, int] | None] = {}  # key: (its one value, times seen), or None if varied
        self._lock = threading.Lock()

    def expect(self, responses: int) -> None:
        """Count a call's responses up front, so that a broken function is stopped without finishing the call."""
        with self._lock:
            self._seen += responses
            self._window = max(self._window, responses)

    def failed(self, request: Request, reason: str, process: ScoringProcess) -> None:
        with self._lock:
            self._failures.append(self._seen)
            while self._failures[0] <= self._seen - self._window:
                self._failures.popleft()
            recent = min(self._seen, self._window)
            failures = min(len(self._failures), recent)
        case = f"{request.location}, response {_excerpt.repr(request.response)}:\n{reason}"
        if failures > self._max_share * max(recent, FEWEST_RESPONSES):
            given = "a list of dicts" if process.reward_type == "batch" else "one dict"
            given = given if process.convention == "easyr1" else f"{process.convention}'s (worker.reward.convention)"
            raise UserError(
                f"{self._name} failed on at least {failures} of the last {recent} responses, more than "
                f"worker.reward.max_failure_share ({self._max_share:g}) allows. Mend it, or raise that share. "
                f"Its reward type is {process.reward_type}, so it is given {given}. The latest failure was on {case}"
            )
        warn_once(
            f"A response could not be scored and is left out of its group. More like it are only counted. {case}",
            topic=f"reward failure: {_kind(reason)}",
        )

    def scored(self, scores: dict[str, float | None]) -> dict[str, float]:
        """The scores, less the extra keys that are not finite numbers."""
        kept = {key: value for key, value in scores.items() if value is not None}
        for key in scores:
            if key not in kept:
                warn_once(f"{self._name}: `{key}` is left out wherever it is not a finite number.")
        if stuck := {key: value for key, value in kept.items() if self._proves_constant(key, value)}:
            values = ", ".join(f"`{key}` was {value:g}" for key, value in stuck.items())
            hint = " If the chat template ends in `<think>`, responses lack that tag." * (stuck.get("format") == 0)
            warn_once(
                f"A score never varies, so it teaches nothing: {values} for all of the first {CONSTANT_AFTER} "
                f"responses. If that is a surprise, compare the responses with what {self._name} expects.{hint}"
            )
        return kept

    def _proves_constant(self, key: str, value: float) -> bool:
        """True once: when a key has had a single value `CONSTANT_AFTER` times."""
        with self._lock:
            state = self._constant.get(key, (value, 0))
            state = self._constant[key] = (value, state[1] + 1) if state and state[0] == value else None
        return state == (value, CONSTANT_AFTER)


def _kind(reason: str) -> str:
    """The line that raised, if there was one: an exception's text may differ with every response."""
    frames = re.findall(r'^  File ".*", line \d+', reason, re.MULTILINE)
    return frames[-1] if frames else re.sub(r"\d+", "", reason.partition(":")[0])[:40]
