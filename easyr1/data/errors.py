"""The errors that a row can have, the size limits on rows, and helpers for their messages."""

import difflib
from collections.abc import Iterable

from easyr1.data.cache import cache_path, name_for, write_to_cache
from easyr1.messages import UserError, listing, warn_once

MAX_ROW_CHARACTERS = 64_000_000  # of a row in a text table, base64 included
MAX_PROMPT_CHARACTERS = 2_000_000
MAX_PICTURE_PIXELS = 80_000_000  # of an image or a frame, as stored
MAX_NESTING = 64  # of the lists and objects in a row
MAX_LISTED_FRAMES = 10_000
MAX_ROW_PIXELS = 1_000_000_000  # of a row's media once resized, at 3 bytes each


class BadRow(Exception):
    """A row cannot be used. The message says why and how to fix it, and whoever catches it adds which row."""


class Overlong(BadRow):
    """A valid row whose prompt does not fit. It is dropped, and does not count as an error."""

    def __init__(self, message: str, key: str, needed: int) -> None:
        """The row would fit with the config's `key` at `needed`."""
        super().__init__(message)
        self.key, self.needed = key, needed


class BadColumn(BadRow):
    """A column would be ignored, though it has a meaning. That is an error of the table, which no skipping hides."""


def check_pixels(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PICTURE_PIXELS:
        raise BadRow(f"it is {width}x{height}, and the limit is {MAX_PICTURE_PIXELS:,} pixels")


def warn_of_short_clip(clip: str) -> None:
    warn_once(f"{clip} ends before its header says. Such clips are used as far as they go.", topic="short clip")


def reason(error: BaseException) -> str:
    """A library's exception in a few words, without its error number and file name."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def nearest_column(name: str, columns: Iterable[str]) -> str:
    """A hint for a name that is not among the columns."""
    names = {str(column).lower(): column for column in columns}
    close = difflib.get_close_matches(name.lower(), names, n=1)
    if name in ("answer", "ground_truth") and "reward_model.ground_truth" in names:  # verl's rows
        close = ["reward_model.ground_truth"]
    guess = f"Did you mean {names[close[0]]!r}? " if close else ""
    return f"{guess}The columns are {', '.join(repr(column)[:40] for column in list(names.values())[:30])}"


def capped_listing(heading: str, items: list[str], shown: int) -> str:
    """A heading over the first `shown` items. A longer list also goes to a file, in full."""
    if len(items) <= shown:
        return listing(heading, items)
    rest = f"and {len(items) - shown:,} more"
    path = cache_path("reports", f"{name_for(items)[:12]}.txt")
    report = listing(heading, items) + "\n"
    try:
        write_to_cache(path, report.encode(errors="backslashreplace"))
    except UserError:
        return listing(heading, [*items[:shown], rest])
    return listing(heading, [*items[:shown], f"{rest}, all listed in {path}"])
