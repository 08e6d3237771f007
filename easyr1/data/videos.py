"""Reading video headers and frames, through PyAV."""

import heapq
import itertools
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from easyr1.data.blobs import Blob
from easyr1.data.errors import BadRow, check_pixels
from easyr1.data.hdr import as_standard_range
from easyr1.records import Size

_SEEK_GAP = 2.0  # seconds; nearer frames are reached by decoding on
_EARLY = 0.004  # seconds; containers round their timestamps
_SLACK = 1.0  # seconds by which an intact clip's stated length may be off
_MOST_REORDERED = 17  # frames; H.264 allows runs of 16 B-frames


class _SeekFailed(Exception):
    """The file's index led past the frame, or nowhere."""


@contextmanager
def _open(blob: Blob) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    # With no protocol allowed, a playlist cannot make FFmpeg open other files or the network.
    options = {"protocol_whitelist": "none"}
    with blob.open() as file:
        nameless = SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)  # FFmpeg reads patterns into names
        with av.open(nameless, "r", container_options=options, metadata_errors="ignore") as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise BadRow("it has no video stream that can be decoded")
            yield container, stream


class ClipHeader(NamedTuple):
    size: Size  # as it is displayed
    frames: int
    fps: float  # their mean rate
    seconds: float
    is_cut: bool = False  # it ends well before the length that it states


def read_header(blob: Blob) -> ClipHeader:
    """A clip's size and length. The stated length is used where it can be trusted, and else frames are counted."""
    with _open(blob) as (container, stream):
        if stream.width:
            check_pixels(stream.width, stream.height)
        first = next(_decode(container, stream), None)  # only a frame tells the rotation
        if first is None:
            raise BadRow("none of its frames can be decoded")
        check_pixels(first.width, first.height)
        size = Size(_display_width(first, stream), first.height)
        check_pixels(*size)
        quarter_turns, _ = _orientation(first)
        if quarter_turns % 2:
            size = Size(size.height, size.width)
        rate = float(stream.average_rate or stream.guessed_rate or 25)
        is_steady = math.isclose(rate, stream.guessed_rate or rate, rel_tol=0.01) and container.format.name != "gif"
        if is_steady and stream.frames and stream.duration and stream.time_base:
            # A clip that was cut without re-encoding counts frames that it never shows.
            frames = max(1, min(stream.frames, round(stream.duration * stream.time_base * rate)))
            if _last_second(container, stream) < frames / rate + _SLACK:
                return ClipHeader(size, frames, rate, frames / rate)
    return ClipHeader(size, *_count_frames(blob, rate))


def _last_second(container: InputContainer, stream: av.VideoStream) -> float:
    """When the last frame is shown. An MP4 states its length in decoding times, which a late last frame can exceed."""
    with suppress(av.FFmpegError):
        container.seek((stream.start_time or 0) + (stream.duration or 0), stream=stream)
    ticks = [packet.pts for packet in _packets(container, stream) if packet.pts is not None and not packet.is_discard]
    return float((max(ticks, default=0) - (stream.start_time or 0)) * (stream.time_base or 0))


def _count_frames(blob: Blob, stated_rate: float) -> tuple[int, float, float, bool]:
    """A clip's frames, mean rate and seconds, and whether it is cut short, from its packets without decoding.

    It serves a header with no count, as in WebM, and a variable rate, for which the header may misstate the length.
    """
    with _open(blob) as (container, stream):
        ticks, end = [], 0.0
        for packet in _packets(container):  # the stated length is that of the longest stream, which may be the audio
            if packet.stream.index == stream.index and not packet.is_discard:
                ticks.append(packet.pts)
            if packet.pts is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        is_cut = 0 < end < (container.duration or 0) / av.time_base - _SLACK
        known = [tick for tick in ticks if tick is not None]
        span = float((max(known) - min(known)) * stream.time_base) if known and stream.time_base else 0.0
    if not span or abs(span - (len(ticks) - 1) / stated_rate) < _EARLY:
        return max(1, len(ticks)), stated_rate, max(1, len(ticks)) / stated_rate, is_cut
    rate = (len(ticks) - 1) / span
    # The last frame lasts as long as the others do on average, unless long pauses have made that average.
    seconds = len(ticks) / rate if 1 / rate <= _SLACK else span + min(1 / rate, 1 / stated_rate)
    return len(ticks), rate, seconds, is_cut


def read_frames(blob: Blob, times: Sequence[float], deadline: float = math.inf) -> Iterator[Image.Image]:
    """The upright frame on screen at each time. It stops early where a damaged clip does."""
    done = 0
    try:
        for picture in _frames_at(blob, times, deadline, _SEEK_GAP):
            done += 1
            yield picture
    except _SeekFailed:
        yield from _frames_at(blob, times[done:], deadline, math.inf)


def _frames_at(blob: Blob, times: Sequence[float], deadline: float, seek_gap: float) -> Iterator[Image.Image]:
    """The frame on screen at each time, seeking across gaps of over `seek_gap` seconds. May raise `_SeekFailed`."""
    with _open(blob) as (container, stream):
        interval = 1 / float(stream.average_rate or stream.guessed_rate or 25)
        frames = _timed(container, stream, interval)
        shown, following = next(frames, None), next(frames, None)
        if shown is None:
            return
        origin = shown.seconds
        for target in (origin + seconds + _EARLY for seconds in times):
            is_far = following is not None and target - following.seconds > seek_gap
            if is_far and stream.time_base and shown.frame.pts is not None:
                try:
                    container.seek(int(target / stream.time_base), stream=stream)
                except av.FFmpegError as error:
                    raise _SeekFailed from error
                frames = _timed(container, stream, interval)
                shown, following = next(frames, None), next(frames, None)
                if shown is None or shown.seconds > target or shown.frame.pts is None:
                    raise _SeekFailed
                seek_gap = max(seek_gap, target - shown.seconds)  # key frames are at least this far apart
            while following and following.seconds <= target:
                if time.monotonic() > deadline:
                    raise TimeoutError("decoding takes too long")
                shown, following = following, next(frames, None)
            lasts = max(interval, float(shown.frame.duration * (stream.time_base or 0)))
            if following is None and target > shown.seconds + lasts:
                return
            yield _as_displayed(shown.frame, stream)


class _TimedFrame(NamedTuple):
    seconds: float
    frame: av.VideoFrame


def _timed(container: InputContainer, stream: av.VideoStream, interval: float) -> Iterator[_TimedFrame]:
    """Frames with their seconds. A raw stream has no clock, so its frames are counted."""
    frames = _decode(container, stream)
    if container.format.name == "avi":
        # AVI stores no display times. The decoder puts B-frames in order, but each keeps its packet's time.
        frames = _with_sorted_times(frames)
    for index, frame in enumerate(frames):
        yield _TimedFrame(index * interval if frame.pts is None else frame.time, frame)


def _with_sorted_times(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """The frames in the same order, with their timestamps redistributed so that they rise."""
    held: deque[av.VideoFrame] = deque()
    ticks: list[int] = []  # a heap
    for frame in itertools.chain(frames, [None] * _MOST_REORDERED):
        if frame is not None:
            held.append(frame)
            heapq.heappush(ticks, frame.pts or 0)
        if held and (frame is None or len(held) > _MOST_REORDERED):
            held[0].pts = heapq.heappop(ticks)
            yield held.popleft()


def _decode(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Every frame that can be decoded. The final None drains the decoder, even where the file breaks off."""
    for packet in itertools.chain(_packets(container, stream), [None]):
        try:
            yield from stream.decode(packet)
        except av.FFmpegError:
            continue


def _packets(container: InputContainer, *streams: av.VideoStream) -> Iterator[av.Packet]:
    try:
        yield from (packet for packet in container.demux(*streams) if packet.size)
    except (av.InvalidDataError, av.EOFError):
        return


def _orientation(frame: av.VideoFrame) -> tuple[int, bool]:
    """Anticlockwise quarter turns, and whether the picture is mirrored after them."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    if stored is None:
        return 0, False
    (a, b, _), (c, d, _) = np.frombuffer(bytes(stored), np.int32).reshape(3, 3)[:2].tolist()
    is_mirrored = a * d < b * c
    return round(math.atan2(-b, -a if is_mirrored else a) / (math.pi / 2)) % 4, is_mirrored


def _display_width(frame: av.VideoFrame, stream: av.VideoStream) -> int:
    """The frame's width on screen, which differs from the stored one where pixels are not square."""
    return max(1, round(frame.width * (stream.sample_aspect_ratio or 1)))


def _as_displayed(frame: av.VideoFrame, stream: av.VideoStream) -> Image.Image:
    picture = as_standard_range(Image.fromarray(frame.to_ndarray(format="rgb24")), stream.codec_context.color_trc)
    width = _display_width(frame, stream)
    if width != frame.width:
        picture = picture.resize((width, frame.height), Image.Resampling.BICUBIC)
    turns, is_mirrored = _orientation(frame)
    if turns:
        picture = picture.rotate(90 * turns, expand=True)
    return picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if is_mirrored else picture
