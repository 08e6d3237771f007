"""Errors, warnings and the console: how the trainer speaks to its user."""

import contextlib
import errno
import logging
import os
import sys
import textwrap
from collections.abc import Iterator

log = logging.getLogger("easyr1")

_said: set[str] = set()


class UserError(Exception):
    """An error that the user can fix. It is printed without a traceback, so it names the cause and the fix."""


class PromptError(Exception):
    """An error in one prompt, found on a worker. Workers do not know rows, so the driver adds which one it was."""

    def __init__(self, message: str, request_id: int | None = None, digests: frozenset[str] = frozenset()) -> None:
        super().__init__(message, request_id, digests)
        self.message, self.request_id, self.digests = message, request_id, digests


@contextlib.contextmanager
def naming_file_errors() -> Iterator[None]:
    """Turn an error of the disk or of a path into a `UserError`, for a command that can simply be run again."""
    try:
        yield
    except OSError as error:
        if not error.filename and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            raise
        place = error.filename or "the output"
        raise UserError(f"Cannot use {place}: {error.strerror}. Check the path and the room on its disk.") from None


def warn_once(message: str, topic: str | None = None) -> None:
    """Warn, unless this message (or any with the same topic) has been given in this run."""
    if (topic or message) not in _said:
        _said.add(topic or message)
        log.warning(message)


def warn_fallback(fast_path: str, cause: object) -> None:
    """Say once that an optional speed-up does not work here. `cause` is an exception or a few words."""
    reason = textwrap.shorten(str(cause), 300) or type(cause).__name__  # a compiler's message runs to pages
    warn_once(f"The run continues without {fast_path}, which is slower but correct: {reason}", topic=fast_path)


def forget_warnings() -> None:
    """Let `warn_once` warn again, for a new run in the same process."""
    _said.clear()


def listing(heading: str, items: list[str]) -> str:
    """A heading over one bullet per item."""
    return "\n".join([heading, *(f"  - {item}" for item in items)])


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError):  # a closed terminal or a full disk must not end the run
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)  # above the progress bar, not through it


def speak_on_console() -> None:
    if not log.handlers:
        log.addHandler(_Console())
        log.setLevel(logging.INFO)


def quiet_libraries() -> None:
    """Turn off the libraries' logs, progress bars and downloads of kernels. Call it before they are imported.

    A variable that the user has set keeps its value.
    """
    for name, value in {
        "TRANSFORMERS_VERBOSITY": "error",
        "DATASETS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "USE_HUB_KERNELS": "NO",  # from 5.25 on, transformers fetches code from the Hub and runs it by default
    }.items():
        os.environ.setdefault(name, value)
