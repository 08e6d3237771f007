"""The size and the frames that each medium is decoded to, planned from its header."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from easyr1.config.schema import DataConfig
from easyr1.data.blobs import FrameList
from easyr1.data.headers import Header
from easyr1.data.media_cells import Mention
from easyr1.records import MediaRef, MediaShape, Size

if TYPE_CHECKING:
    from easyr1.models.prompt_format import PromptFormat

# qwen-vl-utils' rules, which EasyR1 applies to the videos of every model.
_LEAST_FRAMES = 4
_FRAME_PIXELS = 768 * 28 * 28
_CLIP_PIXELS = 0.9 * 128_000 * 28 * 28


@dataclass(frozen=True)
class Plan:
    """A medium's planned shape, and what it takes to plan it again with fewer frames."""

    ref: MediaRef
    stored_frames: int = 1
    stored_fps: float = 0.0
    stored_seconds: float | None = None  # a file's length. A frame list's follows from its frames.

    def with_frames(self, count: int) -> "Plan":
        """`count` frames, evenly spaced from the first to the last."""
        indices = np.linspace(0, self.stored_frames - 1, count).round()
        span = self.stored_frames
        if isinstance(self.ref.source, FrameList) and count > span:  # padding carries the list's clock on
            indices, span = np.arange(count, dtype=float), count
        times = tuple((indices / self.stored_fps).tolist())
        shape = MediaShape("video", self.ref.shape.size, times, self.stored_seconds or span / self.stored_fps)
        return replace(self, ref=replace(self.ref, shape=shape))


def plan_medium(
    mention: Mention, headers: list[Header], row_has_video: bool, config: DataConfig, prompt_format: "PromptFormat"
) -> Plan:
    first, own = headers[0], mention.limits
    # A medium's own limits replace the run's lower ones, and stay within its upper ones.
    max_pixels = min(filter(None, [own.max_pixels, config.max_pixels]), default=None)
    min_pixels = own.min_pixels or config.min_pixels
    if min_pixels and max_pixels:
        min_pixels = min(min_pixels, max_pixels)
    if mention.kind == "image":
        size = limit_size(first.size, config.resize_size, min_pixels, max_pixels)
        shape = MediaShape("image", prompt_format.fit("image", size, row_has_video))
        return Plan(MediaRef(first.blob, first.size, shape))

    fps, multiple = mention.fps or config.video_fps, prompt_format.frame_multiple
    if mention.is_frame_list:
        stored, stored_fps = len(headers), fps
        wanted: float = math.ceil(stored / multiple) * multiple
        wanted = min(wanted, own.nframes or wanted)
    else:
        stored, stored_fps = first.frames, first.fps
        least = math.ceil(own.min_frames / multiple) * multiple if own.min_frames else _LEAST_FRAMES
        wanted = round(own.nframes / multiple) * multiple if own.nframes else max(stored / stored_fps * fps, least)
        wanted = min(wanted, stored)
    count = max(1, int(min(wanted, own.max_frames or wanted, config.video_max_frames) // multiple)) * multiple
    share = 2 * (own.total_pixels or _CLIP_PIXELS) / count  # two frames make one patch
    if own.total_pixels and min_pixels and not own.min_pixels:
        min_pixels = min(min_pixels, int(share / 1.05))
    most = max(min(_FRAME_PIXELS, share), int(1.05 * (min_pixels or 0)))
    size = limit_size(first.size, config.resize_size, min_pixels, min(most, max_pixels or most))
    source = FrameList(tuple(header.blob for header in headers), fps) if mention.is_frame_list else first.blob
    ref = MediaRef(source, first.size, MediaShape("video", prompt_format.fit("video", size, row_has_video)))
    return Plan(ref, stored, stored_fps, None if mention.is_frame_list else first.seconds).with_frames(count)


def limit_size(size: Size, shorter_side: int | None, min_pixels: int | None, max_pixels: float | None) -> Size:
    """`resize_size`, then EasyR1's limits, which scale both sides alike and truncate."""
    width, height = size
    if shorter_side:
        scale = shorter_side / min(size)
        width, height = round(width * scale), round(height * scale)
    if max_pixels and width * height > max_pixels:
        scale = math.sqrt(max_pixels / (width * height))
        width, height = max(1, int(width * scale)), max(1, int(height * scale))
    if min_pixels and width * height < min_pixels:
        scale = math.sqrt(min_pixels / (width * height))
        width, height = int(width * scale), int(height * scale)
    return Size(width, height)
