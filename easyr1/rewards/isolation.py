"""Scores a call, and when it fails, runs smaller parts until the responses at fault are found."""

import time
from collections.abc import Callable

from easyr1.messages import UserError
from easyr1.rewards.process import Request, ScoringProcess
from easyr1.rewards.scores import ContractError, Outcome

Report = Callable[[Request, Outcome], None]


class Scorer:
    """Reports exactly one outcome per request, as soon as it is known."""

    def __init__(self, process: ScoringProcess, name: str, timeout: float) -> None:
        self._process, self._name, self._timeout = process, name, timeout
        self._slowest: float | None = None  # seconds per response, among batch calls that returned

    def score(self, groups: list[list[Request]], report: Report) -> None:
        self._process.start()
        if self._process.reward_type == "sequential":
            self._score_each([request for group in groups for request in group], report)
        else:
            self._score_groups([group for group in groups if group], report)

    def _score_each(self, requests: list[Request], report: Report) -> None:
        parts = [requests]
        while parts:
            part = parts.pop()
            outcomes, fault = self._call(part, self._timeout)
            if fault and len(part) == 1:
                outcomes = {part[0]: fault}
            for request, outcome in outcomes.items():
                report(request, outcome)
            if left := [request for request in part if request not in outcomes]:
                parts += [left[1:], left[:1]]  # the first is the suspect, but in an async call it may be innocent

    def _score_groups(self, groups: list[list[Request]], report: Report) -> None:
        requests = [request for group in groups for request in group]
        seconds = self._timeout * len(requests)
        if len(groups) > 1 and self._slowest is not None:
            # Far slower than ever is likely a hang. Giving up early loses nothing: each group gets its full time next.
            seconds = min(seconds, self._timeout + 10 * self._slowest * len(requests))
        self._process.start()
        began = time.monotonic()
        outcomes, fault = self._call(requests, seconds)
        if outcomes:
            self._slowest = max(self._slowest or 0.0, (time.monotonic() - began) / len(requests))
            for request, outcome in outcomes.items():
                report(request, outcome)
        elif len(groups) > 1:
            for group in groups:
                self._score_groups([group], report)
        elif len(requests) == 1:
            report(requests[0], fault)
        elif requests:
            self._rescue(requests, report)

    def _rescue(self, group: list[Request], report: Report) -> None:
        """Try each response alone, then score the sound ones together, since a score may compare them."""
        sound = []
        for request in group:
            _, fault = self._call_part([request])
            if fault:
                report(request, fault)
            else:
                sound.append(request)
        outcomes, fault = self._call_part(sound)
        for request in sound:
            report(request, outcomes.get(request, fault))

    def _call_part(self, requests: list[Request]) -> tuple[dict[Request, Outcome], str]:
        try:
            return self._process.call(requests, self._timeout * len(requests))
        except ContractError as error:  # the function was promised whole groups
            return {}, f"On part of a group, the function {error}"

    def _call(self, requests: list[Request], seconds: float) -> tuple[dict[Request, Outcome], str]:
        try:
            return self._process.call(requests, seconds)
        except ContractError as error:
            where = "In the call that began with" if error.index is None else "For"
            raise UserError(f"{where} {requests[error.index or 0].location}, {self._name} {error}") from None
