"""From a plugin's `View` to the prompt that engines and learners read."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from PIL import Image

from easyr1.api.view import AlteredMedium, View
from easyr1.data.prompts import digest_of
from easyr1.models.prompt_format import PromptFormat, UnusablePrompt
from easyr1.records import MediaShape, Medium, Message, Pixels, Prompt, Size

_NEW_VIDEO_FPS = 2.0  # for one that takes the place of none


def view_prompt(view: View, prompt_format: PromptFormat, store: Callable[[np.ndarray], Pixels]) -> Prompt:
    """Tokenize a view, and store its altered pictures. Raises `UnusablePrompt` if the model cannot take it."""
    text = prompt_format.render(messages_of(view))
    has_video = any(part["type"] == "video" for message in messages_of(view) for part in message["content"])
    media = [
        medium if isinstance(medium, Medium) else _stored(medium, prompt_format, store, has_video)
        for medium in view._media
    ]
    return prompt_format.build(text, media)


def messages_of(view: View) -> list[Message]:
    """Its messages themselves, and not a copy."""
    return view._messages


def _stored(
    altered: AlteredMedium, prompt_format: PromptFormat, store: Callable[[np.ndarray], Pixels], has_video: bool
) -> Medium:
    """Pictures of the original's size keep it. Others get the nearest size that the model takes."""
    frames, original = altered.frames, altered.original
    size = given = Size(frames.shape[2], frames.shape[1])
    if original is None or size != original.shape.size:
        size = prompt_format.fit(altered.kind, given, has_video)
        frames = np.stack([np.asarray(Image.fromarray(frame).resize(size, prompt_format.resample)) for frame in frames])
    if original and len(frames) == original.shape.frames:
        shape = replace(original.shape, size=size)
    elif altered.kind == "image":
        shape = MediaShape("image", size)
    elif len(frames) % prompt_format.frame_multiple:
        raise UnusablePrompt(f"this model needs a multiple of {prompt_format.frame_multiple} frames in a video")
    else:  # they stand for the same span of time
        duration = original.shape.duration if original else len(frames) / _NEW_VIDEO_FPS
        shape = MediaShape("video", size, tuple(duration * i / len(frames) for i in range(len(frames))), duration)
    digest = digest_of(frames, shape)
    if original and digest == original.digest:
        return original
    frames.flags.writeable = False
    return Medium(digest, original.original_size if original else given, shape, store(frames))
