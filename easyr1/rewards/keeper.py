"""The parent of each scoring process. It runs no user code, so it can clean up even after the trainer's death."""

import contextlib
import ctypes
import os
import select
import signal
import sys

import psutil

# A scheduler sends these to every process of a job.
OUTSIDE_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def main(channel: int, trainer: int) -> None:
    """Fork the worker. When it ends, the trainer ends or a byte arrives on stdin, kill all that it started."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans become our children
    worker = os.fork()
    if worker == 0:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for number in OUTSIDE_SIGNALS:
            signal.signal(number, signal.SIG_DFL)  # a KeyboardInterrupt would pass for the script's own error
        from easyr1.rewards.worker import serve

        return serve(channel)
    for number in OUTSIDE_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    os.close(channel)
    try:
        code = _watch(worker, trainer)
    finally:
        _kill_descendants(worker)
    os._exit(code if code >= 0 else 128 - code)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _watch(worker: int, trainer: int) -> int:
    # The parent is polled too, since a fork of the trainer would keep stdin open.
    while os.getppid() == trainer and not select.select([0], [], [], 0.05)[0]:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == worker:
            return os.waitstatus_to_exitcode(status)
    return -signal.SIGKILL


def _kill_descendants(worker: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(worker, signal.SIGKILL)
    while descendants := psutil.Process().children(recursive=True):  # those that left the group
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        os.wait()
