"""Finds media and reads their headers, in parallel, and remembers them between runs."""

import filecmp
import itertools
import json
import os
import stat
import unicodedata
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from easyr1.data.blobs import Blob, signature_of
from easyr1.data.cache import write_to_cache
from easyr1.data.errors import BadRow, reason, warn_of_short_clip
from easyr1.data.images import read_size
from easyr1.data.media_cells import MediaEntry, PathOrBlob
from easyr1.files import stamp
from easyr1.messages import UserError, warn_once
from easyr1.records import Size


class Header(NamedTuple):
    """What is known about an image or a clip without decoding it."""

    blob: Blob
    signature: str  # of the file's length and a sample of its bytes
    size: Size
    frames: int
    fps: float
    seconds: float | None = None  # if it does not follow from the frames and their rate


class HeaderRequest(NamedTuple):
    """A file or embedded cell whose header is wanted. A relative path may start from `table_folder`."""

    place: PathOrBlob
    is_video: bool
    table_folder: str


def header_requests(media_entry: MediaEntry, table_folder: str) -> list[HeaderRequest]:
    """One request for an image or a clip, and one per frame for a frame list."""
    is_video = media_entry.kind == "video" and not media_entry.is_frame_list
    return [HeaderRequest(place, is_video, table_folder) for place in media_entry.places]


class HeaderReader:
    """Reads the headers of one table's media, through a cache file that `save` updates."""

    def __init__(self, cache_file: Path, image_dir: str | None, threads: int) -> None:
        self._cache_file = cache_file
        self._image_dir = os.path.abspath(os.path.expanduser(image_dir)) if image_dir else None
        self._working_folder = os.getcwd()
        self._threads = threads
        self._changed = False
        try:
            self._known: dict[str, list[Any]] = dict(json.loads(cache_file.read_bytes()))
        except (OSError, ValueError, TypeError):
            self._known = {}

    def read(self, wanted: Iterable[HeaderRequest]) -> dict[HeaderRequest, Header | BadRow]:
        """Each request's header, or its error. Threads hide the wait for a network disk or a video's demuxer."""
        distinct = list(dict.fromkeys(wanted))
        shares = [distinct[first :: self._threads] for first in range(self._threads)]
        with ThreadPoolExecutor(self._threads) as pool:
            read = pool.map(lambda share: [(request, self._header(request)) for request in share], shares)
            return dict(itertools.chain.from_iterable(read))

    def save(self) -> None:
        if self._changed:
            try:
                write_to_cache(self._cache_file, json.dumps(self._known).encode())
            except UserError as error:
                warn_once(f"{error} Until then, every start reads the media headers again.", topic="header cache")

    def _header(self, request: HeaderRequest) -> Header | BadRow:
        try:
            blob, status = self._find(request)
        except BadRow as error:
            return error
        key = f"{request.is_video:d}:{blob.start}:{blob.length}:{blob.path}"
        entry = self._known.get(key)
        if not entry or entry[:3] != stamp(status):
            try:
                entry = [*stamp(status), *_probe(blob, request.is_video)]
            except Exception as error:  # decoders raise all kinds on damaged files
                return BadRow(f"cannot read {blob}: {reason(error)}")
            self._known[key], self._changed = entry, True
        signature, width, height, frames, fps, seconds, is_cut = entry[3:]
        if is_cut:
            warn_of_short_clip(str(blob))
        return Header(blob, signature, Size(width, height), frames, fps, seconds)

    def _find(self, request: HeaderRequest) -> tuple[Blob, os.stat_result]:
        """Locate a medium's file. Raises `BadRow` if there is none."""
        place = request.place
        if isinstance(place, Blob):
            try:
                return place, os.stat(place.path)
            except OSError as error:
                raise BadRow(f"cannot read {place}: {reason(error)}") from error
        folders = [self._image_dir] if self._image_dir else [self._working_folder, request.table_folder]
        for spelling in _spellings(place):
            for folder in folders:
                path = os.path.join(folder, spelling)
                try:
                    status = os.stat(path)
                except PermissionError as error:
                    raise BadRow(f"cannot read {path}: {reason(error)}") from error
                except (OSError, ValueError):
                    continue
                if not stat.S_ISREG(status.st_mode):
                    raise BadRow(f"{path} is not a file. For a folder of frames, list the frames")
                _require_unambiguous(place, path, os.path.join(folders[-1], spelling))
                return Blob(path), status
        if os.path.isabs(place):
            raise BadRow(f"{place:.300} does not exist")
        raise BadRow(f"{place:.300} is not in {' or '.join(dict.fromkeys(folders))}. Check data.image_dir")


def _require_unambiguous(place: str, found: str, beside_table: str) -> None:
    """Raise if a relative path names different files from the working directory and from the table's folder."""
    if found == beside_table or not os.path.isfile(beside_table) or os.path.samefile(found, beside_table):
        return
    if not filecmp.cmp(found, beside_table, shallow=False):
        raise UserError(
            f"{place} may mean {found} or {beside_table}, which differ. Set data.image_dir to the folder that all "
            "relative paths start from, or run from another folder, so that each starts from its table's"
        )


def _spellings(path: str) -> Iterable[str]:
    """The path as written, then as a spreadsheet, Windows or macOS may have meant it."""
    yield path
    tidy = os.path.expanduser(path.strip().replace("\\", "/"))
    yield from dict.fromkeys([tidy, unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy)])


def _probe(blob: Blob, is_video: bool) -> tuple[str, int, int, int, float, float, bool]:
    """Read a medium's signature, width, height, frames, fps and seconds, and whether it is cut short."""
    if not (signature := signature_of(blob)):
        raise BadRow("it is empty")
    if not is_video:
        return signature, *read_size(blob), 1, 0.0, 0.0, False
    from easyr1.data.videos import read_header

    clip = read_header(blob)
    return signature, *clip.size, clip.frames, clip.fps, clip.seconds, clip.is_cut
