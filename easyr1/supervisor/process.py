"""The trainer's side of the protocol: start a child under a supervisor, exchange messages with it, and end it."""

import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from easyr1.messages import UserError
from easyr1.supervisor.main import OUTSIDE_SIGNALS, SIGNAL_EXIT_BASE

IMPORT_SECONDS = 600.0  # for the script's import, which may load a model
EXIT_SECONDS = 1.0  # for a child that we disconnected to flush its files and exit
_DEATH_SECONDS = 10.0  # for the exit code of a child that closed its end of the socket
_MAX_SOCKET_TIMEOUT = 1e6  # the system refuses much longer waits
_STDERR = 2

# With -P, and the trainer's paths last, a `random.py` in the working folder cannot hide the standard library's.
_BOOTSTRAP = """import sys
sys.path += [path for path in dict.fromkeys(sys.argv[4:]) if path not in sys.path]
from easyr1.supervisor.main import supervise
supervise(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))"""


class UserScript(Protocol):
    """What this package needs of a `Script`: its config key and path for messages, and a way to import it."""

    @property
    def key(self) -> str: ...

    @property
    def path(self) -> str: ...

    def module(self, own_process: bool) -> object: ...


class ChildDeath(NamedTuple):
    """Why a child ended."""

    reason: str  # a sentence for the user
    by_outside_signal: bool  # Ctrl-C or a scheduler ended it, so the script is not to blame


class ScriptLoadError(UserError):
    """The script raised, hung or crashed while the child loaded it, or it does not fit its settings."""

    def __init__(self, message: str, by_outside_signal: bool = False) -> None:
        super().__init__(message)
        self.by_outside_signal = by_outside_signal


class SupervisedProcess:
    """One child process, from its start to its end. To replace a child, make another of these.

    `module` names the module whose `serve(connection)` the child runs. `send` and `receive` block. They raise
    `TimeoutError`, or `ConnectionError` if the child is dead or disconnected. Without timeouts, one thread may send
    while another receives. Any thread may call `disconnect` or `kill`.
    """

    def __init__(self, module: str, stdout: int | None = _STDERR) -> None:
        """By default what the child prints goes to standard error, and stays out of a command's results."""
        self._socket, child_socket = socket.socketpair()
        self._incoming = self._socket.makefile("rb")
        with child_socket:
            self._supervisor = _start_supervisor(module, child_socket.fileno(), stdout)
        self._disconnected = False
        self._killed = False
        self._kill_lock = threading.Lock()

    @property
    def is_running(self) -> bool:
        return self._supervisor.poll() is None

    def load_script(self, script: UserScript, settings: Sequence[Any], timeout: float = IMPORT_SECONDS) -> Any:
        """Have the child import the script, and return the details in its ready message.

        Raises `ScriptLoadError` if that fails. The child is then gone.
        """
        failed = f"{script.key}: {script.path} failed to import."
        try:
            self.send((script, *settings), timeout)
            reply = self.receive(timeout)
        except TimeoutError:
            self.kill()
            raise ScriptLoadError(f"{failed} It was still running after {timeout:g} s.") from None
        except ConnectionError:
            death = self.explain_death()
            raise ScriptLoadError(f"{failed} {death.reason}", death.by_outside_signal) from None
        if "load_error" in reply:
            self.kill()
            raise ScriptLoadError(reply["load_error"])
        return reply["ready"]

    def send(self, message: Any, timeout: float | None = None) -> None:
        data = pickle.dumps(message)
        try:
            self._set_timeout(timeout)
            self._socket.sendall(data)
        except TimeoutError:
            raise
        except OSError as error:  # also if another thread has closed the socket
            raise ConnectionError(error) from None

    def receive(self, timeout: float | None = None) -> dict[str, Any]:
        try:
            self._set_timeout(timeout)
            line = self._incoming.readline()
        except TimeoutError:
            raise
        except (OSError, ValueError) as error:  # also if another thread has closed the socket
            raise ConnectionError(error) from None
        if not line.endswith(b"\n"):
            raise ConnectionError("The child closed its end of the socket.")
        return json.loads(line)

    def disconnect(self) -> None:
        """Wake the threads that wait in `send` or `receive`. An idle child takes this as the sign to exit."""
        self._disconnected = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def explain_death(self) -> ChildDeath:
        """After a `ConnectionError`: clean up, and say how the child ended."""
        exit_code = self.kill(grace=EXIT_SECONDS if self._disconnected else _DEATH_SECONDS)
        if exit_code is not None:
            number = -exit_code if exit_code < 0 else exit_code - SIGNAL_EXIT_BASE  # negative: the supervisor's own
            if number in signal.valid_signals():
                reason = f"Its process was ended by signal {number} ({signal.strsignal(number)})."
                return ChildDeath(reason, by_outside_signal=number in OUTSIDE_SIGNALS)
        return ChildDeath(f"Its process ended with exit code {exit_code}.", by_outside_signal=False)

    def close(self) -> None:
        """Give the child a moment to exit normally, then kill whatever is left."""
        self.kill(grace=EXIT_SECONDS)

    def kill(self, grace: float = 0.0) -> int | None:
        """End the child and all its descendants. Returns its exit code if it ended by itself within `grace` seconds."""
        with self._kill_lock:
            if self._killed:
                return None
            self._killed = True
            self.disconnect()
            self._incoming.close()
            self._socket.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._supervisor.wait(grace)
            exit_code = self._supervisor.returncode
            self._supervisor.communicate(b"!")  # any byte tells it to kill
            return exit_code

    def _set_timeout(self, seconds: float | None) -> None:
        self._socket.settimeout(None if seconds is None else min(seconds, _MAX_SOCKET_TIMEOUT))


def _start_supervisor(module: str, socket_fd: int, stdout: int | None) -> "subprocess.Popen[bytes]":
    import_paths = [os.path.abspath(path) for path in [*sys.path, "."]]
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-c", _BOOTSTRAP, module, str(socket_fd), str(os.getpid()), *import_paths],
        stdin=subprocess.PIPE,
        stdout=stdout,
        pass_fds=[socket_fd],
        env={"PYTHONHASHSEED": "0", **os.environ},
        start_new_session=True,  # Ctrl-C is for the trainer, which may want to finish its step
    )
