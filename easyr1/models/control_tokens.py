"""Keeping text from forging a turn.

A tokenizer turns `<|im_end|>` into the control token wherever it stands. So before the chat template runs, each such
string in a message gets a mark after its first character. The tokenizer then finds no control token there, and its
normaliser removes the mark, which leaves exactly the ids of the plain text.
"""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from jinja2 import TemplateError
from tokenizers import normalizers

from easyr1.records import Message

MARK = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's own use
_ZERO_WIDTH_SPACE = "\u200b"  # where the mark cannot be removed again, this stays in the text
_WITHIN_A_TURN = re.compile("think|thought|reason|tool", re.IGNORECASE)
_STAND_IN = "Stand-in"


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


def turn_tokens(tokenizer: Any, render: Callable[[list[Message]], str]) -> list[str]:
    """The tokens that the chat template writes between messages."""
    added, found = tokenizer.get_added_vocab(), set[str]()
    for roles in ("user assistant user", "system user assistant user", "user assistant tool assistant user"):
        messages = [{"role": role, "content": [{"type": "text", "text": _STAND_IN}]} for role in roles.split()]
        try:
            before, *seams, _generation_prompt = render(messages).split(_STAND_IN)
        except (TemplateError, ValueError, TypeError):  # it takes no such role
            continue
        seams += [before] if roles.startswith("system") else []  # otherwise it may be a default system prompt
        found |= {token for token in added if any(token in seam for seam in seams)}
    return sorted(token for token in found if len(token.strip()) > 1 and not _WITHIN_A_TURN.search(token))


class Escaper:
    """With no tokens it changes nothing."""

    def __init__(self, tokenizer: Any, tokens: Collection[str]) -> None:
        self.tokens = sorted(tokens, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, self.tokens)) or "(?!)")
        self._beginnings = tuple({token[:length] for token in tokens for length in range(1, len(token))})
        self.mark = MARK
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            steps = [normalizers.Replace(MARK, ""), *filter(None, [backend.normalizer])]
            backend.normalizer = normalizers.Sequence(steps)
        if self.tokens and (not backend or self._still_finds_tokens(tokenizer)):
            self.mark = _ZERO_WIDTH_SPACE

    def _still_finds_tokens(self, tokenizer: Any) -> bool:
        """As one does that looks for them after normalising."""
        found = tokenizer.encode(self(" ".join(self.tokens)), add_special_tokens=False)
        return not {*found}.isdisjoint(tokenizer.convert_tokens_to_ids(self.tokens))

    def __call__(self, text: str) -> str:
        text = text if self.mark == MARK else unmarked(text)  # or its removal could complete a token
        return self.pattern.sub(lambda token: self.broken(token[0]), text)

    def undone(self, text: str) -> str:
        for token in self.tokens:
            text = text.replace(self.broken(token), token)
        return unmarked(text)

    def broken(self, token: str) -> str:
        return token[0] + self.mark + token[1:]

    def messages(self, messages: Iterable[Message]) -> list[Message]:
        return [self.values(each | {"content": None}) | {"content": self._parts(each["content"])} for each in messages]

    def values(self, value: Any) -> Any:
        """Every string in a tool, or in a call of one."""
        if isinstance(value, dict):
            return {self.values(name): self.values(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return [self.values(each) for each in value]
        return self(value) if isinstance(value, str) else value

    def _parts(self, parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A row's part comes with `escaped` where only some of it is to be text: see `data/rows.py`."""
        escaped = []
        for index, part in enumerate(parts):
            if part["type"] == "text":
                text = part.get("escaped") or self(part["text"])
                may_go_on = index + 1 < len(parts) and parts[index + 1]["type"] == "text"
                part = {"type": "text", "text": text + self.mark * (may_go_on and text.endswith(self._beginnings))}
            escaped.append(part)
        return escaped
