"""How the trainer speaks to its user."""

import logging

log = logging.getLogger("easyr1")

_said: set[str] = set()


class UserError(Exception):
    """Something the user can mend. It is printed without a traceback, so it names the cause and the mend."""


def warn_once(message: str, topic: str | None = None) -> None:
    """Warn, unless this message (or any with the same topic) has been given in this run."""
    if (topic or message) not in _said:
        _said.add(topic or message)
        log.warning(message)


def forget_warnings() -> None:
    """Begin a new run in the same process."""
    _said.clear()


def listing(heading: str, items: list[str]) -> str:
    """A heading over one bullet per item."""
    return "\n".join([heading, *(f"  - {item}" for item in items)])
