"""Scores a call, and when it fails, runs smaller parts until the responses at fault are found."""

import threading
import time
from collections.abc import Callable

from easyr1.messages import UserError, warn_once
from easyr1.rewards.process import Request, ScoringProcess, TimedOut
from easyr1.rewards.scores import ContractError, Outcome

Report = Callable[[Request, Outcome], None]

_TIMEOUTS_FOR_FIRST_CALL, _TIMEOUTS_FOR_START = 2, 10


class Scorer:
    """Reports exactly one outcome per request, as soon as it is known."""

    def __init__(self, process: ScoringProcess, name: str, timeout: float) -> None:
        self._process, self._name, self._timeout = process, name, timeout
        self._slowest: float | None = None  # seconds per response, among batch calls that returned
        self._has_waited_for_start = False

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
        if not requests:
            return
        is_first = self._slowest is None and not self._has_waited_for_start
        if is_first and len(requests) > 1:
            outcomes, fault = self._first_call(requests)
        else:
            outcomes, fault = self._call(requests, self._patience(len(requests)))
        if outcomes:
            self._report_all(outcomes, report)
        elif len(groups) > 1:
            for group in groups:
                self._score_groups([group], report)
        elif len(requests) == 1:
            report(requests[0], fault)
        else:
            self._rescue(requests, report, was_cut_short=isinstance(fault, TimedOut))

    def _patience(self, responses: int) -> float:
        """Far slower than ever is likely a hang. Giving up early loses nothing: `_rescue` allows the full time."""
        return min(self._timeout * responses, self._timeout + 10 * (self._slowest or 0.0) * responses)

    def _timed_call(self, requests: list[Request], seconds: float) -> tuple[dict[Request, Outcome], str]:
        self._process.start()
        began = time.monotonic()
        outcomes, fault = self._process.call(requests, seconds)
        if outcomes:
            self._slowest = max(self._slowest or 0.0, (time.monotonic() - began) / len(requests))
        return outcomes, fault

    def _first_call(self, requests: list[Request]) -> tuple[dict[Request, Outcome], str]:
        """Nothing says yet how long a call should take, so a slow one gets a warning and a few timeouts."""
        warning = (
            f"{self._name} has given no result in {self._timeout:g} s (see worker.reward.timeout) for {len(requests)} "
            f"responses, from {requests[0].location} on. It will be given fewer at a time if that lasts."
        )
        timer = threading.Timer(self._timeout, warn_once, [warning, "slow reward"])
        timer.start()
        try:
            outcomes, fault = self._call(requests, self._timeout * min(len(requests), _TIMEOUTS_FOR_FIRST_CALL))
        finally:
            timer.cancel()
        if isinstance(fault, TimedOut):
            self._wait_for_start(requests)
        return outcomes, fault

    def _wait_for_start(self, requests: list[Request]) -> None:
        """A function may load a model in its first call. That looks like a hang on any response, so it gets longer."""
        self._has_waited_for_start = True
        longer = self._timeout * min(len(requests), _TIMEOUTS_FOR_START)
        for request, seconds in ((requests[-1], self._timeout), (requests[len(requests) // 2], longer)):
            if not isinstance(self._call_part([request], seconds)[1], TimedOut):
                return

    def _rescue(self, group: list[Request], report: Report, was_cut_short: bool) -> None:
        """Try each response alone, then score the sound ones together, since a score may compare them."""
        faults = {request: self._call_part([request])[1] for request in group}
        sound = [request for request in group if not faults[request]]
        hangs = any(isinstance(each, TimedOut) for each in faults.values())
        if was_cut_short and not hangs and len(sound) < len(group):
            # None of them hangs, so it may be a slow function that can only score whole groups.
            outcomes, _ = self._call_part(group)
            if outcomes:
                return self._report_all(outcomes, report)
        for request in group:
            if faults[request]:
                report(request, faults[request])
        outcomes, fault = self._call_part(sound)
        self._report_all({request: outcomes.get(request, fault) for request in sound}, report)

    def _report_all(self, outcomes: dict[Request, Outcome], report: Report) -> None:
        for request, outcome in outcomes.items():
            report(request, outcome)

    def _call_part(self, requests: list[Request], seconds: float | None = None) -> tuple[dict[Request, Outcome], str]:
        try:
            return self._timed_call(requests, seconds or self._timeout * len(requests))
        except ContractError as error:  # the function was promised whole groups
            return {}, f"On part of a group, the function {error}"

    def _call(self, requests: list[Request], seconds: float) -> tuple[dict[Request, Outcome], str]:
        try:
            return self._timed_call(requests, seconds)
        except ContractError as error:
            where = "In the call that began with" if error.index is None else "For"
            raise UserError(f"{where} {requests[error.index or 0].location}, {self._name} {error}") from None
