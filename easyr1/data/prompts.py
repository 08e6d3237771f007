"""From a task to its prompt: the one place where training decodes and resizes media. It is thread-safe."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import xxhash

from easyr1.config.schema import DataConfig
from easyr1.data.errors import BadRow, reason, warn_of_short_clip
from easyr1.data.geometry import limit_size
from easyr1.data.images import read_image, read_pictures
from easyr1.models.prompt_format import PromptFormat, UnusablePrompt
from easyr1.records import LocalPixels, MediaRef, MediaShape, Medium, Pixels, Prompt, Size, Task

RETRY_PAUSES = (0.1, 0.4)  # seconds
DEADLINE_SECONDS = 60.0  # for a medium, retries included
DEADLINE_SECONDS_PER_FRAME = 1.0

_Decoded = tuple[np.ndarray, MediaShape]


class RowError(Exception):
    """A row that passed the scan cannot be loaded now. The message names the row and the file."""


def build_prompt(
    task: Task, prompt_format: PromptFormat, store: Callable[[np.ndarray], Pixels] = LocalPixels
) -> Prompt:
    """Decode a task's media and tokenize its messages. Raises `RowError` if that fails.

    `store` decides where each medium's uint8 [frames, height, width, 3] array is kept.
    """
    if task.error:
        raise RowError(f"{task.location}: {task.error}")
    media: dict[MediaRef, Medium] = {}
    for ref in dict.fromkeys(task.media):
        try:
            frames, shape = _decode_in_time(ref, prompt_format)
        except Exception as error:  # decoders raise all kinds on damaged files
            raise RowError(f"{task.location}: cannot read {ref.source}: {reason(error)}") from error
        if shape != ref.shape:
            warn_of_short_clip(f"{task.location}: {ref.source}")
        media[ref] = Medium(digest_of(frames, shape), ref.original_size, shape, store(frames))
    try:
        return prompt_format.build(prompt_format.render(task.messages), [media[ref] for ref in task.media])
    except UnusablePrompt as error:
        raise RowError(f"{task.location}: {error}") from error


def image_medium(
    data: bytes,
    config: DataConfig,
    prompt_format: PromptFormat,
    store: Callable[[np.ndarray], Pixels],
    beside_video: bool = False,
) -> Medium:
    """An image that no row holds, such as an agent's observation, sized as a row's would be."""
    picture = read_image(data)
    original = Size(*picture.size)
    limited = limit_size(original, config.resize_size, config.min_pixels, config.max_pixels)
    shape = MediaShape("image", prompt_format.fit("image", limited, beside_video))
    frames = np.asarray(picture.resize(shape.size, prompt_format.resample))[None]
    return Medium(digest_of(frames, shape), original, shape, store(frames))


def digest_of(frames: np.ndarray, shape: MediaShape) -> str:
    """A hash of a medium's shape and pixels, which identifies it in caches."""
    digest = xxhash.xxh3_128(repr(shape).encode())
    digest.update(frames.data)
    return digest.hexdigest()


def _decode_in_time(ref: MediaRef, prompt_format: PromptFormat) -> _Decoded:
    """`_decode` with retries and a deadline.

    It runs in a thread that can be abandoned, since a read from a dead mount never returns.
    """
    allowed = DEADLINE_SECONDS + DEADLINE_SECONDS_PER_FRAME * ref.shape.frames
    deadline = time.monotonic() + allowed
    result: Future[_Decoded] = Future()

    def attempts() -> None:
        for pause in (*RETRY_PAUSES, None):
            try:
                return result.set_result(_decode(ref, prompt_format, deadline))
            except Exception as error:
                if pause is None or time.monotonic() > deadline:
                    return result.set_exception(error)
                time.sleep(pause)

    thread = threading.Thread(target=attempts, name="easyr1-decode", daemon=True)
    thread.start()
    thread.join(allowed)
    if not result.done():
        raise TimeoutError(f"it was not decoded within {allowed:.0f} s")
    return result.result()


def _decode(ref: MediaRef, prompt_format: PromptFormat, deadline: float) -> _Decoded:
    """The resized frames, as uint8 [frames, height, width, 3], and their shape. A cut clip has fewer than planned."""
    shape = ref.shape
    frames = np.empty((shape.frames, shape.size.height, shape.size.width, 3), np.uint8)
    count = 0
    for count, picture in enumerate(read_pictures(ref, shape.timestamps, deadline), 1):
        if count == 1 and shape.kind == "image" and picture.size != ref.original_size:
            raise BadRow("its size has changed since the run began")
        frames[count - 1] = np.asarray(picture.resize(shape.size, prompt_format.resample))
    if not count:
        raise BadRow("none of its frames can be decoded")
    if count < shape.frames:
        multiple = prompt_format.frame_multiple
        kept = [min(index, count - 1) for index in range(max(multiple, count // multiple * multiple))]
        times = tuple(shape.timestamps[index] for index in kept)
        frames, shape = frames[kept], replace(shape, timestamps=times, duration=shape.timestamps[kept[-1] + 1])
    frames.flags.writeable = False
    return frames, shape
