"""Builds the policy's prompt from a chat's messages, without ever tokenising a sampled token again.

Decoding a reply and encoding it again may give other ids. So when a request continues an earlier one, its prompt is

    [earlier prompt ids] [the ids that were sampled] [the template's text after that reply, tokenised]

The earlier turn is then an exact prefix of the new one, and both train as one sequence.
"""

import base64
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import xxhash
from jinja2 import TemplateError

from easyr1.agents.protocol import TASK_MEDIUM_URL, ChatRequest, Refused
from easyr1.agents.replies import ParsedReply
from easyr1.config.schema import Config
from easyr1.data.errors import reason
from easyr1.data.prompts import image_medium
from easyr1.models.control_tokens import unmarked
from easyr1.models.prompt_format import PromptFormat, UnusablePrompt
from easyr1.models.tool_text import said, with_tools_as_text
from easyr1.records import Medium, Message, Pixels, Prompt, Turn

_REPLY_MARKER = "\x00reply\x00"  # rendered in place of a reply, to find the template's text that follows it


class Exchange(NamedTuple):
    """A request and one sampled answer to it."""

    request: ChatRequest
    turn: Turn
    reply: ParsedReply
    turn_index: int  # in its episode


class Chat:
    """Turns chat requests into prompts. All episodes share one, from any thread."""

    def __init__(self, config: Config, prompt_format: PromptFormat, store: Callable[[np.ndarray], Pixels]) -> None:
        """`store` puts an image's pixels where the workers can read them."""
        self.config = config
        self.format = prompt_format
        self.store = store
        self._images: WeakValueDictionary[tuple[int, bool], Medium] = WeakValueDictionary()

    def load_medium(self, url: str, task_media: Sequence[Medium]) -> Medium:
        """The medium at a URL: one of the row's own, or a base64 image.

        A growing chat sends its images again in every call, so each is kept for as long as a prompt refers to it.
        """
        for index, task_medium in enumerate(task_media):
            if url == f"{TASK_MEDIUM_URL}{index}":
                return task_medium
        if not url.startswith("data:"):
            raise Refused(f"An image must be a base64 data: URL, or one of task['messages'], not {url[:80]!r}.")
        beside_video = any(task_medium.shape.kind == "video" for task_medium in task_media)
        key = (xxhash.xxh3_128_intdigest(url.encode()), beside_video)
        medium = self._images.get(key)
        if medium is None:
            try:
                data = base64.b64decode(url.partition(",")[2])
                medium = image_medium(data, self.config.data, self.format, self.store, beside_video)
            except Exception as error:  # decoders raise all kinds
                raise Refused(f"An image cannot be read: {reason(error)}.") from None
            self._images[key] = medium
        return medium

    def build_prompt(self, request: ChatRequest, history: Sequence[Exchange]) -> Prompt:
        """The request's prompt, which extends the latest exchange in `history` that it continues, if there is one.

        A prompt that does not fit is refused and never cut, so an observation is added whole or not at all.
        """
        try:
            text = self._render(request.messages, request.tools)
            prompt = None
            for earlier in reversed(history):
                if self._continues(request, text, earlier):
                    prompt = self._extend(earlier, request)
                    break
            if prompt is None:
                prompt = self.format.build(text, request.media)
        except (UnusablePrompt, TemplateError) as error:
            raise Refused(f"These messages make no prompt: {error}.") from None
        self._check_size(prompt)
        return prompt

    def _check_size(self, prompt: Prompt) -> None:
        tokens, max_tokens = len(prompt.ids), self.config.data.max_prompt_length
        if tokens > max_tokens:
            message = f"The prompt has {tokens} tokens, over data.max_prompt_length={max_tokens}."
            raise Refused(message, "context_length_exceeded")
        images = sum(medium.shape.kind == "image" for medium in prompt.media)
        max_images = self.config.worker.rollout.limit_images
        if 0 < max_images < images:
            message = f"The prompt has {images} images, over worker.rollout.limit_images={max_images}."
            raise Refused(message, "context_length_exceeded")

    def _continues(self, request: ChatRequest, rendered: str, earlier: Exchange) -> bool:
        """Whether the request's messages are the earlier ones, then the very reply that they got, and then more."""
        reply, reply_index = earlier.reply, len(earlier.request.messages)
        if not self.format.can_extend or request.tools != earlier.request.tools:
            return False
        if len(request.messages) < reply_index + 2:
            return False
        sent_back = request.messages[reply_index]
        return (
            request.messages[:reply_index] == earlier.request.messages
            and sent_back["role"] == "assistant"
            and text_of(sent_back).strip() == (reply.content or "").strip()
            and [call["function"] for call in sent_back.get("tool_calls", [])] == reply.tool_calls
            # Where the agent or the template drops past reasoning, the model must not see it either.
            and all((part or "").strip() in unmarked(rendered) for part in (reply.reasoning, reply.content))
        )

    def _extend(self, earlier: Exchange, request: ChatRequest) -> Prompt | None:
        """The earlier prompt, its sampled ids, and what the template writes after them.

        None if the template does not show the reply exactly once.
        """
        turn = earlier.turn
        messages = list(request.messages)
        messages[len(earlier.request.messages)] = said("assistant", _REPLY_MARKER)
        pieces = self._render(messages, request.tools).split(_REPLY_MARKER)
        if len(pieces) != 2:
            return None
        after_reply = pieces[1]
        tokenizer = self.format.tokenizer
        if int(turn.ids[-1]) in tokenizer.added_tokens_decoder:  # the model wrote its end-of-turn token itself
            after_reply = after_reply.removeprefix(tokenizer.decode(turn.ids[-1:].tolist()))
        new_media = request.media[len(turn.prompt.media) :]
        return self.format.extend(turn.prompt, turn.ids, after_reply, new_media)

    def _render(self, messages: list[Message], tools: list[Any]) -> str:
        if self.format.lists_tools:
            return self.format.render(messages, tools or None)
        return self.format.render(with_tools_as_text(messages, tools))


def text_of(message: Message) -> str:
    """A message's text, with `<image>` or `<video>` in place of each medium."""
    return "".join(part.get("text", f"<{part['type']}>") for part in message["content"])
