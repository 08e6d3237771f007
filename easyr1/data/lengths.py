"""Makes prompts fit `max_prompt_length`, from text and planned shapes alone."""

import bisect
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from easyr1.config.schema import DataConfig
from easyr1.data.errors import Overlong
from easyr1.data.geometry import MediaPlan
from easyr1.records import MediaShape, Message

if TYPE_CHECKING:
    from easyr1.models.prompt_format import PromptFormat

_BOUNDARY_TOKENS = 4  # allowed for at each boundary between parts, where text tokenises otherwise than it does alone
_DUMMY_TEXT = "Stand-in"
_LEAST_CHARACTERS = 16  # of a shortened text
_ELLIPSIS = " ... "

_Outline = tuple[tuple[str, tuple[str, ...]], ...]  # each message's role and the types of its parts


class FittedPrompt(NamedTuple):
    """A prompt that fits, and whether its clips were thinned or its text shortened for that."""

    messages: list[Message]
    plans: list[MediaPlan]
    thinned: bool = False
    shortened: bool = False


def prompt_length(messages: list[Message], shapes: Sequence[MediaShape], prompt_format: "PromptFormat") -> int:
    """The prompt's exact number of tokens, media included."""
    return len(prompt_format.encode(prompt_format.render(messages), shapes))


class PromptFitter:
    """Fits prompts into `data.max_prompt_length` and clips into `data.video_max_tokens`."""

    def __init__(self, config: DataConfig, prompt_format: "PromptFormat") -> None:
        self._config = config
        self._format = prompt_format
        self._media_tokens = lru_cache(4096)(prompt_format.media_tokens)
        self._template_tokens = lru_cache(1024)(self._measure_template)
        self._placeholders = list(prompt_format.placeholders.values())

    def fit(self, messages: list[Message], plans: list[MediaPlan]) -> FittedPrompt:
        """Thin the clips, and only then shorten the text. Raises `Overlong` if that is not enough."""
        limit, clip_limit = self._config.max_prompt_length, self._config.video_max_tokens
        if clip_limit:
            plans = [self._thin(plan, clip_limit) for plan in plans]
            if over := [plan for plan in plans if _is_video(plan) and self._tokens(plan) > clip_limit]:
                raise Overlong(
                    f"a clip has {self._tokens(over[0]):,} tokens even at its fewest frames, over "
                    f"data.video_max_tokens={clip_limit}. Raise that, or lower data.min_pixels and data.max_pixels",
                    "data.video_max_tokens",
                    max(map(self._tokens, over)),
                )
        planned, plans = plans, [self._thin(plan, limit) for plan in plans]  # never tokenise a whole long clip
        if self._surely_fits(messages, plans, limit):
            return FittedPrompt(messages, plans, plans != planned)
        length = self._length(messages, plans)
        while length > limit:
            thinner = self._thin_all(plans, length - limit)
            if thinner == plans:
                break
            plans, length = thinner, self._length(messages, thinner)
        if length <= limit:
            return FittedPrompt(messages, plans, plans != planned)
        if not self._config.filter_overlong_prompts:
            shorter = self._shorten(messages, plans)
            if shorter:
                return FittedPrompt(shorter, plans, plans != planned, shortened=True)
        media = f", {sum(map(self._tokens, plans)):,} of them for media" if plans else ""
        key = "data.max_prompt_length"
        raise Overlong(f"its prompt has {length:,} tokens{media}, over {key}={limit}", key, length)

    def is_longer(self, fitted: FittedPrompt, limit: int) -> bool:
        """Whether a fitted prompt has more tokens than another limit."""
        if limit >= self._config.max_prompt_length or self._surely_fits(fitted.messages, fitted.plans, limit):
            return False
        return self._length(fitted.messages, fitted.plans) > limit

    def _length(self, messages: list[Message], plans: list[MediaPlan]) -> int:
        return prompt_length(messages, [plan.ref.shape for plan in plans], self._format)

    def _tokens(self, plan: MediaPlan) -> int:
        return self._media_tokens(plan.ref.shape)

    def _surely_fits(self, messages: list[Message], plans: list[MediaPlan], limit: int) -> bool:
        """Whether a cheap upper bound on the prompt's tokens is within the limit. False means "count them".

        Most rows are far below the limit, and this spares them the chat template and often the tokenizer.
        """
        if any(len(message) > 2 for message in messages):  # it has tool calls, or other fields that the outline lacks
            return False
        outline = tuple((message["role"], tuple(part["type"] for part in message["content"])) for message in messages)
        template = self._template_tokens(outline)
        parts = [part for message in messages for part in message["content"]]
        texts = [self._format.escape(part["text"]) for part in parts if part["type"] == "text"]
        if template is None or any(mark in text for mark in self._placeholders for text in texts):
            return False
        boundary_tokens = 2 * _BOUNDARY_TOKENS * (len(texts) + len(plans))
        room = limit - template - boundary_tokens - sum(map(self._tokens, plans))
        # A token takes at least one byte of the text, once that is normalised.
        if sum(max(len(text.encode()), len(unicodedata.normalize("NFKC", text).encode())) for text in texts) <= room:
            return True
        return room > 0 and sum(len(self._format.tokenize(text)) for text in texts) <= room

    def _measure_template(self, outline: _Outline) -> int | None:
        """Tokens that the chat template adds to such messages. None unless it shows each part exactly once."""
        messages = []
        for role, part_types in outline:
            parts = [{"type": kind, "text": _DUMMY_TEXT} if kind == "text" else {"type": kind} for kind in part_types]
            messages.append({"role": role, "content": parts})
        text = self._format.render(messages)
        kinds = [kind for _, kinds in outline for kind in kinds]
        marks = [("text", _DUMMY_TEXT), *self._format.placeholders.items()]
        if any(text.count(mark) != kinds.count(kind) for kind, mark in marks):
            return None
        return len(self._format.tokenize(text))

    def _thin(self, plan: MediaPlan, budget: int) -> MediaPlan:
        """The clip with as many frames as the budget holds, but no fewer than the model takes."""
        step, count = self._format.frame_multiple, plan.ref.shape.frames
        if not _is_video(plan) or count <= step:
            return plan
        size = plan.ref.shape.size
        # Tokens grow about linearly with frames, so the two shortest clips give an estimate.
        one_step = self._media_tokens(MediaShape("video", size, (0.0,) * step, 1.0))
        two_steps = self._media_tokens(MediaShape("video", size, (0.0,) * (2 * step), 1.0))
        count = min(count, step * max(1, 1 + (budget - one_step) // max(1, two_steps - one_step)))
        thinned = plan if count == plan.ref.shape.frames else plan.with_frames(count)
        while count > step and (tokens := self._tokens(thinned)) > budget:  # later timestamps have more digits
            count = max(step, count * budget // tokens // step * step)
            thinned = plan.with_frames(count)
        return thinned

    def _thin_all(self, plans: list[MediaPlan], excess: int) -> list[MediaPlan]:
        """Save `excess` tokens. Clips get equal shares, and a short one leaves the rest of its share to the others."""
        clips = sorted((self._tokens(plan), index) for index, plan in enumerate(plans) if _is_video(plan))
        budget, plans = sum(tokens for tokens, _ in clips) - excess, list(plans)
        for done, (_, index) in enumerate(clips):
            plans[index] = self._thin(plans[index], budget // (len(clips) - done))
            budget -= self._tokens(plans[index])
        return plans

    def _shorten(self, messages: list[Message], plans: list[MediaPlan]) -> list[Message] | None:
        """Cut the user's longest texts to the greatest length that fits."""

        def overflows(characters: int) -> bool:
            return self._length(_cut(messages, characters), plans) > self._config.max_prompt_length

        if overflows(_LEAST_CHARACTERS):
            return None
        longest = max(len(part.get("text", "")) for message in messages for part in message["content"])
        # The search ends beside a length that it saw fit, even where tokens do not grow with characters.
        first_over = bisect.bisect_left(range(longest), True, lo=_LEAST_CHARACTERS + 1, key=overflows)
        return _cut(messages, first_over - 1)


def _is_video(plan: MediaPlan) -> bool:
    return plan.ref.shape.kind == "video"


def _cut(messages: list[Message], characters: int) -> list[Message]:
    """The messages with each user text cut to about `characters`.

    A text loses its middle, since the question and the format instruction tend to be at its ends.
    """

    def cut(part: dict[str, str]) -> dict[str, str]:
        if len(part.get("text", "")) <= characters + len(_ELLIPSIS):
            return part
        texts = {name: part[name] for name in ("text", "escaped") if name in part}
        head, tail = (characters + 1) // 2, characters // 2
        return part | {name: text[:head] + _ELLIPSIS + text[-tail:] for name, text in texts.items()}

    shortened = []
    for message in messages:
        if message["role"] == "user":
            message = {**message, "content": [cut(part) for part in message["content"]]}
        shortened.append(message)
    return shortened
