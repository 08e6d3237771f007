"""Video files, through PyAV."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace

import av
from av.container import InputContainer
from PIL import Image

from easyr1.data.blobs import Blob
from easyr1.data.faults import BadRow, check_pixels
from easyr1.records import Size

_SEEK_GAP = 2.0  # seconds; nearer frames are reached by decoding on
_EARLY = 0.004  # seconds; containers round their timestamps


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


def read_header(blob: Blob) -> tuple[Size, int, float]:
    """The upright size, the number of frames and their mean rate."""
    with _open(blob) as (container, stream):
        if stream.width:
            check_pixels(stream.width, stream.height)
        first = next(_decode(container, stream), None)  # only a frame tells the rotation
        if first is None:
            raise BadRow("none of its frames can be decoded")
        check_pixels(first.width, first.height)
        size = Size(first.height, first.width) if _quarter_turns(first) % 2 else Size(first.width, first.height)
        rate = float(stream.average_rate or stream.guessed_rate or 25)
        is_steady = math.isclose(rate, stream.guessed_rate or rate, rel_tol=0.01) and container.format.name != "gif"
        if is_steady and stream.frames and stream.duration and stream.time_base:
            # A clip that was cut without re-encoding counts frames that it never shows.
            return size, max(1, min(stream.frames, round(stream.duration * stream.time_base * rate))), rate
    return size, *_count_frames(blob, rate)


def _count_frames(blob: Blob, stated_rate: float) -> tuple[int, float]:
    """For a header with no count, as in WebM, or a variable rate, whose length it may misstate. Nothing is decoded."""
    with _open(blob) as (container, stream):
        ticks = [packet.pts for packet in _packets(container, stream) if not packet.is_discard]
        known = [tick for tick in ticks if tick is not None]
        span = float((max(known) - min(known)) * stream.time_base) if known and stream.time_base else 0.0
    if not span or abs(span - (len(ticks) - 1) / stated_rate) < _EARLY:
        return max(1, len(ticks)), stated_rate
    return len(ticks), (len(ticks) - 1) / span


def read_frames(blob: Blob, times: Sequence[float], deadline: float = math.inf) -> Iterator[Image.Image]:
    """The upright frame on screen at each time. It stops early where a damaged clip does."""
    done = 0
    try:
        for frame in _frames_at(blob, times, deadline, _SEEK_GAP):
            done += 1
            yield _upright(frame)
    except _SeekFailed:
        yield from map(_upright, _frames_at(blob, times[done:], deadline, math.inf))


def _frames_at(blob: Blob, times: Sequence[float], deadline: float, seek_gap: float) -> Iterator[av.VideoFrame]:
    with _open(blob) as (container, stream):
        interval = 1 / float(stream.average_rate or stream.guessed_rate or 25)
        frames = _timed(container, stream, interval)
        shown, following = next(frames, None), next(frames, None)
        if shown is None:
            return
        origin = shown[0]
        for target in (origin + seconds + _EARLY for seconds in times):
            if following and target - following[0] > seek_gap and stream.time_base and shown[1].pts is not None:
                try:
                    container.seek(int(target / stream.time_base), stream=stream)
                except av.FFmpegError as error:
                    raise _SeekFailed from error
                frames = _timed(container, stream, interval)
                shown, following = next(frames, None), next(frames, None)
                if shown is None or shown[0] > target or shown[1].pts is None:
                    raise _SeekFailed
                seek_gap = max(seek_gap, target - shown[0])  # key frames are at least this far apart
            while following and following[0] <= target:
                if time.monotonic() > deadline:
                    raise TimeoutError("decoding takes too long")
                shown, following = following, next(frames, None)
            lasts = max(interval, float(shown[1].duration * (stream.time_base or 0)))
            if following is None and target > shown[0] + lasts:
                return
            yield shown[1]


def _timed(container: InputContainer, stream: av.VideoStream, interval: float) -> Iterator[tuple[float, av.VideoFrame]]:
    """Frames with their seconds. A raw stream has no clock, so its frames are counted."""
    for index, frame in enumerate(_decode(container, stream)):
        yield index * interval if frame.pts is None else frame.time, frame


def _decode(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Every frame that can be decoded. The final None drains the decoder, even where the file breaks off."""
    for packet in itertools.chain(_packets(container, stream), [None]):
        try:
            yield from stream.decode(packet)
        except av.FFmpegError:
            continue


def _packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    try:
        yield from (packet for packet in container.demux(stream) if packet.size)
    except (av.InvalidDataError, av.EOFError):
        return


def _quarter_turns(frame: av.VideoFrame) -> int:
    return round(frame.rotation / 90) % 4


def _upright(frame: av.VideoFrame) -> Image.Image:
    picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
    return picture.rotate(90 * turns, expand=True) if (turns := _quarter_turns(frame)) else picture
