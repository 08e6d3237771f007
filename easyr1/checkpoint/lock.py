"""One run at a time in a folder."""

import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from easyr1.messages import UserError, warn_once

_held: set[Path] = set()  # a POSIX lock does not keep out the process that holds it


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """The kernel frees a POSIX lock when its process dies and, unlike `flock`, forked children do not keep it alive."""
    path = folder.resolve() / ".lock"
    if path in _held:
        raise _in_use(folder, "this process")
    with path.open("a+") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise _in_use(folder, path.read_text() or "another process") from None
            warn_once(f"{folder} cannot be locked ({error.strerror}), so nothing stops a second run from using it.")
        file.truncate(0)
        _name_holder(file.fileno())
        _held.add(path)
        try:
            yield
        finally:
            _held.discard(path)


def _name_holder(descriptor: int) -> None:
    try:
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # the holder may be about to free the room
            raise


def _in_use(folder: Path, holder: str) -> UserError:
    return UserError(
        f"Another run ({holder}) is writing to {folder}. "
        "Stop it, or set another trainer.experiment_name or trainer.save_checkpoint_path."
    )
