"""The trainer's handle on one scoring process."""

import threading
from concurrent.futures import CancelledError
from dataclasses import dataclass

from easyr1.config.schema import RewardConfig
from easyr1.messages import warn_once
from easyr1.plugins import Script
from easyr1.rewards.scores import ContractError, Outcome
from easyr1.supervisor.process import IMPORT_SECONDS, ScriptLoadError, SupervisedProcess


@dataclass(frozen=True, eq=False)
class ScoreRequest:
    """One response to score. Requests are compared by identity, since two responses may be equal."""

    pickled_input: bytes  # pickled alone, so that a function that edits one input's row changes no other's
    seed: int
    location: str  # the row's file and line, for messages
    response: str  # for messages


@dataclass(frozen=True)
class CallResult:
    """What came back from one call to the scoring process."""

    outcomes: dict[ScoreRequest, Outcome]
    error: str = ""  # why the other requests have no outcome
    timed_out: bool = False


class ScoringProcess:
    """A child process that runs the reward function. It starts on demand, and again after a hang or a crash.

    One thread uses it, but any thread may `cancel` it.
    """

    def __init__(self, plugin: Script, config: RewardConfig) -> None:
        self._plugin = plugin
        self._config = config
        self._child: SupervisedProcess | None = None
        self._cancelled = False
        self._lock = threading.Lock()
        # The child reports these once it has loaded the script.
        self.reward_type = ""
        self.convention = ""
        self.needs_ids = False
        self.is_stateless = False
        self.memory_bytes = 0

    def start(self, retry: bool = True) -> SupervisedProcess:
        """The running child, with the script loaded. Raises a `UserError` if the script cannot be loaded."""
        if self._child and self._child.is_running:
            return self._child
        child = self._replace_child()
        config = self._config
        settings = (config.reward_function_kwargs, config.reward_type, config.convention, config.load_media)
        try:
            details = child.load_script(self._plugin, settings, timeout=max(IMPORT_SECONDS, config.timeout))
        except ScriptLoadError as error:
            self._raise_if_cancelled()
            if error.by_outside_signal and retry:
                return self.start(retry=False)
            raise
        self.reward_type = details["reward_type"]
        self.convention = details["convention"]
        self.needs_ids = details["needs_ids"]
        self.is_stateless = details["is_stateless"]
        self.memory_bytes = details["memory_bytes"]
        if details["warning"]:
            warn_once(details["warning"])
        return child

    def call(self, requests: list[ScoreRequest], timeout: float, retry: bool = True) -> CallResult:
        """Score the requests, waiting at most `timeout` seconds for each reply.

        A batch function replies once, and a sequential one once per request. A call that Ctrl-C or a scheduler
        ended is made once more. Raises `ContractError` if the function returns something that is not a score.
        """
        child = self.start()
        outcomes: dict[ScoreRequest, Outcome] = {}
        if not requests:
            return CallResult(outcomes)
        try:
            child.send([(request.seed, request.pickled_input) for request in requests], timeout)
            while len(outcomes) < len(requests):
                reply = child.receive(timeout)
                if "batch_error" in reply:
                    return CallResult({}, reply["batch_error"])
                if "contract_error" in reply:
                    child.kill()  # more replies may be on their way, and the next call would read them
                    raise ContractError(reply["contract_error"], reply["index"])
                for index, outcome in reply["outcomes"]:
                    outcomes[requests[index]] = outcome
        except TimeoutError:
            child.kill()
            error = f"It gave no result in {timeout:g} s (see worker.reward.timeout)."
            return CallResult(outcomes, error, timed_out=True)
        except ConnectionError:
            death = child.explain_death()
            self._raise_if_cancelled()
            if death.by_outside_signal and retry:
                return self.call(requests, timeout, retry=False)
            return CallResult(outcomes, death.reason)
        return CallResult(outcomes)

    def cancel(self) -> None:
        """End the call in progress, and every later one, with `CancelledError`."""
        with self._lock:
            self._cancelled = True
            if self._child:
                self._child.disconnect()

    def close(self) -> None:
        if self._child:
            self._child.close()

    def _replace_child(self) -> SupervisedProcess:
        if self._child:
            self._child.kill()
        with self._lock:
            self._raise_if_cancelled()
            self._child = SupervisedProcess("easyr1.rewards.worker")
            return self._child

    def _raise_if_cancelled(self) -> None:
        if self._cancelled:
            raise CancelledError from None
