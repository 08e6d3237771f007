"""Parsing media cells. A path, bytes, a `data:` URI, a dict or a list of frames each become a `MediaEntry`."""

import ast
import base64
import binascii
import io
import math
import re
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import Image

from easyr1.data.blobs import Blob, store_in_cache
from easyr1.data.errors import MAX_LISTED_FRAMES, BadColumn, BadRow
from easyr1.data.text_tables import JSON
from easyr1.records import MediaKind

PathOrBlob = str | Blob  # a path as the row wrote it, or embedded bytes

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_PICTURE_NAME = re.compile(r"\.(png|jpe?g|bmp|tiff?|webp)$", re.IGNORECASE)
_CLIP_NAME = re.compile(r"\.(mp4|mov|mkv|webm|avi)$", re.IGNORECASE)
_LONGEST_SUFFIX = 5
_PLACE_KEYS = ("bytes", "path", "image", "video", "image_url", "video_url", "url")
_DESCRIBING_KEYS = ("type", "id", "name", "format", "width", "height", "duration")  # they ask for nothing
_BARE_BASE64 = re.compile("(iVBORw0KGgo|/9j/)[A-Za-z0-9+/]{40}")  # how a PNG and a JPEG begin


class MediaLimits(NamedTuple):
    """Limits that a row sets for one medium, by qwen-vl-utils' names. verl's rows have them."""

    nframes: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    total_pixels: int | None = None


class MediaEntry(NamedTuple):
    """A medium as its row gives it, before any file is opened."""

    kind: MediaKind
    places: tuple[PathOrBlob, ...]
    is_frame_list: bool = False
    fps: float | None = None
    limits: MediaLimits = MediaLimits()


def parse_list(cell: Any) -> Any:
    """The list that a text cell spells in JSON or Python, as in a CSV. Any other cell is returned as it is."""
    if isinstance(cell, str) and cell.startswith("[") and cell.rstrip().endswith("]"):
        for parse in (JSON.decode, ast.literal_eval):
            try:
                return parse(cell)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell


def is_empty(cell: Any) -> bool:
    """Whether a cell is null, blank, or the NaN that pandas writes for both."""
    return cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, float) and cell != cell)


def entries(cell: Any) -> list[Any]:
    """A cell's non-empty items. A single value counts as a list of one."""
    cell = parse_list(cell)
    return [entry for entry in (cell if _is_list(cell) else [cell]) if not is_empty(entry)]


def are_pictures(items: list[Any]) -> bool:
    """Whether every item is the name of an image file."""
    return all(isinstance(item, str) and _PICTURE_NAME.search(item) for item in items)


def names_a_file(kind: MediaKind, text: str) -> bool:
    """Whether the text ends with an image's or a video's file extension."""
    return bool((_PICTURE_NAME if kind == "image" else _CLIP_NAME).search(text[-_LONGEST_SUFFIX:]))


def parse_entry(kind: MediaKind, entry: Any, fps: Any = None) -> MediaEntry:
    """Parse one item of a media cell. `fps` is the row's rate, which the item's own overrides."""
    fields = {key: value for key, value in entry.items() if not is_empty(value)} if isinstance(entry, dict) else {}
    limits = MediaLimits(**{key: _count(key, fields[key]) for key in MediaLimits._fields if key in fields})
    fps = _rate(fields.get("fps", fps))
    entry = _unwrap(entry)
    if kind == "image":
        return MediaEntry(kind, (_place(entry),), limits=limits)
    if not _is_list(entry):
        return MediaEntry(kind, (_place(entry),), fps=fps, limits=limits)
    if not 0 < len(entry) <= MAX_LISTED_FRAMES:
        raise BadRow(f"a frame list takes 1 to {MAX_LISTED_FRAMES:,} frames, not {len(entry):,}")
    return MediaEntry(
        kind, tuple(_place(_unwrap(frame)) for frame in entry), is_frame_list=True, fps=fps, limits=limits
    )


def place_in(entry: Any) -> Any:
    """The path, bytes or frame list inside an entry, or None.

    It unwraps `datasets`' {"bytes", "path"}, Qwen's {"video", "fps"} and OpenAI's {"image_url": {"url"}}.
    """
    if not isinstance(entry, dict):
        return entry
    for key in _PLACE_KEYS:
        if not is_empty(entry.get(key)):
            return place_in(entry[key])
    return None


def _is_list(cell: Any) -> bool:
    return type(cell) in (list, tuple)  # a Blob is a tuple too


def _unwrap(entry: Any) -> Any:
    """`place_in`, with an error for a field that would be ignored."""
    if not isinstance(entry, dict):
        return entry
    settings = ("fps", *MediaLimits._fields)
    for key, value in entry.items():
        if value is not None and key not in (*_PLACE_KEYS, *_DESCRIBING_KEYS, *settings):
            if key in ("video_start", "video_end"):
                raise BadRow(f"{key} is not supported, and the whole clip would be shown. Cut the clip instead")
            raise BadColumn(f"a medium's {key!r} would be ignored. Remove it. A medium can set {', '.join(settings)}")
    place = place_in(entry)
    if place is None:
        raise BadRow(f"a medium needs a `path` or `bytes`, but has only {entry!r:.80}")
    return place


def _place(entry: Any) -> PathOrBlob:
    """One image or clip as a path or a `Blob`. Bytes in memory move to the cache."""
    if isinstance(entry, Blob):
        return entry
    if isinstance(entry, Image.Image):
        file = io.BytesIO()
        entry.save(file, "TIFF")  # lossless in every mode
        entry = file.getvalue()
    if isinstance(entry, bytes):
        return store_in_cache(entry)
    if hasattr(entry, "__fspath__"):
        entry = str(entry)
    if not isinstance(entry, str):
        raise BadRow(f"a medium is a path or bytes, not {entry!r:.60}")
    if is_data_uri(entry):
        try:
            return store_in_cache(base64.b64decode(entry.partition(",")[2]))
        except (binascii.Error, ValueError) as error:
            raise BadRow(f"its data: URI is not valid base64 ({error})") from error
    if _BARE_BASE64.match(entry):
        raise BadColumn('a medium is bare base64. Put "data:image/png;base64," before it, with data.row_transform')
    entry = entry.removeprefix("file://")
    if _URL.match(entry):
        raise BadRow(f"{entry:.200} is a URL, and those are not fetched. Download it and give its path")
    return entry


def is_data_uri(text: str) -> bool:
    return text.startswith("data:") and ";base64," in text[:100]


def _rate(cell: Any) -> float | None:
    if is_empty(cell):
        return None
    try:
        if 0 < float(cell) < math.inf:
            return float(cell)
    except (TypeError, ValueError):
        pass
    raise BadRow(f"a video's fps is a number above 0, such as 0.5, not {cell!r:.40}")


def _count(key: str, cell: Any) -> int:
    with suppress(TypeError, ValueError):
        if 1 <= float(cell) < math.inf:
            return int(float(cell))
    raise BadRow(f"a medium's {key} is a whole number from 1, not {cell!r:.40}")
