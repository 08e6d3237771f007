"""A prompt as a plugin sees and alters it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from easyr1.records import MediaKind, Medium, Message, Task


class AlteredMedium(NamedTuple):
    """Pictures that a plugin has made. They become a `Medium` when the view is used."""

    kind: MediaKind
    frames: np.ndarray  # uint8 [frames, height, width, 3]
    original: Medium | None  # the one whose place it takes


class View:
    """A row's prompt, or an altered copy of it. It never changes: `replace` and `map_pictures` return a new one.

    The pictures are Pillow images, at the size at which the model sees them.
    """

    def __init__(self, task: Task, messages: list[Message], media: Sequence[Medium | AlteredMedium]) -> None:
        self._task, self._messages, self._media = task, messages, tuple(media)

    @property
    def row(self) -> dict[str, Any]:
        """The row's columns."""
        return self._task.columns

    @property
    def row_id(self) -> str:
        """A name for the row, which stays the same for the whole run."""
        return self._task.id

    @property
    def answer(self) -> Any:
        return self._task.answer

    @property
    def messages(self) -> list[Message]:
        """A copy of the chat. Each `content` is a list of parts: `{"type": "text", "text": ...}`, images and videos."""
        return copy.deepcopy(self._messages)

    @property
    def text(self) -> str:
        """The text of the last user message."""
        return "".join(part.get("text", "") for part in _last_user_message(self._messages)["content"])

    @property
    def images(self) -> list[Image.Image]:
        return [frames[0] for frames in self._pictures("image")]

    @property
    def videos(self) -> list[list[Image.Image]]:
        """Each video's frames."""
        return self._pictures("video")

    def replace(
        self,
        *,
        text: str | None = None,
        messages: list[Message] | None = None,
        images: Sequence[Image.Image] | None = None,
        videos: Sequence[Sequence[Image.Image]] | None = None,
    ) -> "View":
        """A copy with these changes. An empty list of images or videos also removes their places in the messages.

        `text` replaces that of the last user message, and follows its media. In `messages`, a content may be a string.
        """
        chat = self.messages if messages is None else [_with_parts(message) for message in copy.deepcopy(messages)]
        if text is not None:
            last = _last_user_message(chat)
            last["content"] = [*(part for part in last["content"] if part["type"] != "text"), _text_part(text)]
        media = {kind: self._of_kind(kind) for kind in _KINDS}
        for kind, clips in zip(_KINDS, (None if images is None else [[each] for each in images], videos), strict=True):
            if clips is None:
                continue
            before = [*media[kind], *[None] * len(clips)]
            media[kind] = [_altered(kind, frames, old) for frames, old in zip(clips, before, strict=False)]
            if not clips:
                for message in chat:
                    message["content"] = [part for part in message["content"] if part["type"] != kind]
        places = [part["type"] for message in chat for part in message["content"] if part["type"] != "text"]
        for kind in _KINDS:
            if places.count(kind) != len(media[kind]):
                raise ValueError(f"The messages show {places.count(kind)} {kind}s, and {len(media[kind])} are given.")
        return View(self._task, chat, [media[kind].pop(0) for kind in places])

    def map_pictures(self, function: Callable[[Image.Image], Image.Image]) -> "View":
        """A copy in which `function` has been applied to every image, and then to every frame."""
        images = [function(image) for image in self.images]
        return self.replace(images=images, videos=[[function(frame) for frame in video] for video in self.videos])

    def _of_kind(self, kind: MediaKind) -> list[Medium | AlteredMedium]:
        return [each for each in self._media if (each.shape.kind if isinstance(each, Medium) else each.kind) == kind]

    def _pictures(self, kind: MediaKind) -> list[list[Image.Image]]:
        clips = (each.pixels.get() if isinstance(each, Medium) else each.frames for each in self._of_kind(kind))
        return [[Image.fromarray(frame) for frame in frames] for frames in clips]


_KINDS: tuple[MediaKind, ...] = ("image", "video")


def _altered(kind: MediaKind, frames: Sequence[Image.Image], old: Medium | AlteredMedium | None) -> AlteredMedium:
    if not all(isinstance(frame, Image.Image) for frame in frames):
        raise TypeError(f"A picture must be a Pillow image. Use Image.fromarray for the {kind}s.")
    if len({frame.size for frame in frames}) != 1:
        raise ValueError("A video needs at least one frame, and all of its frames need the same size.")
    original = old.original if isinstance(old, AlteredMedium) else old
    return AlteredMedium(kind, np.stack([np.asarray(frame.convert("RGB")) for frame in frames]), original)


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _with_parts(message: Message) -> Message:
    return message | {"content": [_text_part(message["content"])]} if isinstance(message["content"], str) else message


def _last_user_message(messages: list[Message]) -> Message:
    return next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
