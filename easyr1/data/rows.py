"""From a table's row to messages, media and an answer. No medium is opened here."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
from PIL import Image

from easyr1.config.schema import DataConfig
from easyr1.data.blobs import Blob
from easyr1.data.faults import MAX_PROMPT_CHARACTERS, BadRow, nearest_column
from easyr1.data.media_cells import (
    Mention,
    are_pictures,
    entries,
    from_text,
    is_data_uri,
    is_empty,
    mention,
    names_a_file,
)
from easyr1.data.template import PromptTemplate
from easyr1.data.text_tables import Number, Row
from easyr1.messages import warn_once
from easyr1.records import MediaKind, Message

_MARKER = re.compile("<(image|video)>")
_ROLES = {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_ROLES |= {"human": "user", "gpt": "assistant"}  # ShareGPT's names
_FPS_COLUMN = "video_fps"


@dataclass
class Draft:
    messages: list[Message]
    mentions: list[Mention]  # in the order of their markers
    answer: Any
    columns: Row


class RowReader:
    def __init__(self, config: DataConfig, model_takes: Collection[MediaKind], needs_answer: bool = True) -> None:
        self.config, self.needs_answer = config, needs_answer
        self.template = PromptTemplate(config.format_prompt) if config.format_prompt else None
        self._media_keys: dict[MediaKind, str] = {"image": config.image_key, "video": config.video_key}
        self._is_text_model = not model_takes
        if self.template and not {"content", config.prompt_key} & self.template.variables:
            warn_once("data.format_prompt never uses {{ content }}, so the model will not see the prompt column.")

    def read(self, row: Row) -> Draft:
        inline: dict[str, list[Any]] = {"image": [], "video": []}
        turns = _turns(self._required(row, "prompt_key"), inline)
        has_answer = self.needs_answer or not is_empty(row.get(self.config.answer_key))
        answer = _ground_truth(self._required(row, "answer_key")) if has_answer else ""
        if self.template:
            last = max(index for index, (role, _) in enumerate(turns) if role == "user")
            turns[last] = ("user", self.template.render(turns[last][1], row))
        whole = "\n".join(text for _, text in turns)
        _check_text(whole)
        self._check_options(row, whole)

        if self._is_text_model and not any(key in row or inline[kind] for kind, key in self._media_keys.items()):
            # With no media anywhere, "<video>" is just text, as in a question about HTML.
            messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
            return Draft(messages, [], answer, _plain(row))
        kinds = _MARKER.findall(whole)
        self._check_unseen_media(row, kinds)
        media = {kind: iter(self._mentions(kind, row, inline[kind], kinds.count(kind))) for kind in self._media_keys}
        messages = [{"role": role, "content": _parts(text)} for role, text in turns]
        return Draft(messages, [next(media[kind]) for kind in kinds], answer, _plain(row))

    def _required(self, row: Row, key: str) -> Any:
        column = getattr(self.config, key)
        if column not in row:
            raise BadRow(f"it has no {column!r} (data.{key}). {nearest_column(column, row)}")
        cell = row[column]
        if isinstance(cell, Blob | bytes):
            try:
                cell = (cell.read() if isinstance(cell, Blob) else cell).decode()
            except UnicodeError as error:
                raise BadRow(f"its {column!r} (data.{key}) holds bytes that are not text") from error
        if is_empty(cell) and (key == "prompt_key" or not isinstance(cell, str)):
            mend = "" if key == "prompt_key" else '. Write "" if the reward needs no answer'
            raise BadRow(f"its {column!r} is empty{mend}")
        return cell

    def _mentions(self, kind: MediaKind, row: Row, inline: list[Any], markers: int) -> list[Mention]:
        column = self._media_keys[kind]
        if not markers and not inline and column not in row:
            return []
        items = inline or entries(row.get(column))
        if kind == "video" and markers == 1 and len(items) > 1 and are_pictures(items):
            items = [items]
        if len(items) != markers:
            counts = f"its prompt has {markers} <{kind}> but"
            if inline:
                raise BadRow(f"{counts} its messages hold {len(items)}. Give all of them in the messages, or none")
            if column not in row:
                raise BadRow(f"{counts} it has no {column!r} (data.{kind}_key). {nearest_column(column, row)}")
            raise BadRow(f"{counts} {column!r} holds {len(items)}. Write one for each, there or in data.format_prompt")
        if kind == "image" or not items:
            return [mention(kind, item) for item in items]
        if "fps" in row and _FPS_COLUMN not in row:
            warn_once(f"The column 'fps' does not set how a row's clips are sampled. One named {_FPS_COLUMN!r} does.")
        rates = entries(row.get(_FPS_COLUMN)) or [None]
        if len(rates) not in (1, len(items)):
            raise BadRow(f"its {_FPS_COLUMN!r} has {len(rates)} rates for {len(items)} videos. Give one, or one each")
        return [mention(kind, item, rates[index % len(rates)]) for index, item in enumerate(items)]

    def _check_unseen_media(self, row: Row, shown: list[str]) -> None:
        used = (self.config.prompt_key, self.config.answer_key, *self._media_keys.values())
        for kind, key in self._media_keys.items():
            if key in row or kind in shown:
                continue
            usual_names = (kind, f"{kind}s", f"{kind}_path")
            for column, cell in row.items():
                if column not in used and (
                    entries(cell) if column in usual_names else not shown and names_a_file(kind, cell)
                ):
                    warn_once(f"The model never sees the column {column!r}. Set data.{kind}_key and add <{kind}>.")

    def _check_options(self, row: Row, prompt: str) -> None:
        if "options" not in row or (self.template and "options" in self.template.variables):
            return
        options = row["options"]
        if not all(str(each) in prompt for each in entries([*options.values()] if type(options) is dict else options)):
            warn_once("Rows have an 'options' column that the model never sees. Use it in data.format_prompt.")


def chat_messages(prompt: Any) -> list[Message]:
    """A prompt as a row would give it, with markers for its media."""
    return [{"role": role, "content": _parts(text)} for role, text in _turns(prompt, {"image": [], "video": []})]


def _turns(cell: Any, inline: dict[str, list[Any]]) -> list[tuple[str, str]]:
    """Each message's role and its text with markers. Media given inside the messages are added to `inline`."""
    if isinstance(cell, str) and cell[:1] == "[" and re.match(r"""\[\s*\{\s*["'](role|content|from)["']""", cell):
        cell = from_text(cell)
    if isinstance(cell, str | int | float):
        return [("user", str(cell))]
    turns = []
    for message in cell if isinstance(cell, list) else [cell]:
        role = message.get("role") or message.get("from") if isinstance(message, dict) else None
        if not isinstance(role, str) or role.lower() not in _ROLES:
            raise BadRow(
                "a prompt is a string, or messages with a `content` and a `role` of system, user, assistant or tool, "
                f"not {message!r:.80}"
            )
        content = message.get("content", message.get("value"))
        parts = content if isinstance(content, list) else [content]
        turns.append((_ROLES[role.lower()], "".join(_part_text(part, inline) for part in parts)))
    if not any(role == "user" and text.strip() for role, text in turns):
        raise BadRow("its messages hold nothing from the user")
    if turns[-1][0] == "assistant":
        raise BadRow("its messages end with the assistant's, which would show the model the answer. Remove that one")
    return turns


def _part_text(part: Any, inline: dict[str, list[Any]]) -> str:
    if isinstance(part, str):
        return part
    kind = str(part.get("type")).removesuffix("_url") if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return part["text"]
    if kind not in inline:
        raise BadRow(f"a message's content is text, images and videos, not {part!r:.80}")
    if any(part.get(key) is not None for key in (kind, f"{kind}_url", "path", "url", "bytes")):
        inline[kind].append(part)
    return f"<{kind}>"


def _check_text(text: str) -> None:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise BadRow(f"its prompt has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeError as error:
        raise BadRow("its prompt holds half of a \\u escape pair, such as a cut emoji. Remove it") from error


def _parts(text: str) -> list[dict[str, str]]:
    pieces = _MARKER.split(text)  # text, kind, text, ...
    parts = [{"type": piece} if i % 2 else {"type": "text", "text": piece} for i, piece in enumerate(pieces) if piece]
    return parts or [{"type": "text", "text": ""}]


def _ground_truth(cell: Any) -> Any:
    """Lists and objects stay as they are. Anything else is its text, since reward scripts compare strings."""
    if isinstance(cell, str):
        if not cell.strip():
            warn_once("Some answers are blank, and the reward gets them as they are.")
        return cell
    if isinstance(cell, list | tuple | dict | np.ndarray):
        return _plain(cell)
    if isinstance(cell, int | float | Decimal):
        warn_once("Some answers are not strings. `ground_truth` is their text, such as '1.50'; `row` has the value.")
    return str(cell).lower() if isinstance(cell, bool) else str(cell)


def _plain(cell: Any) -> Any:
    """The cell without embedded bytes, and in types that any process can unpickle."""
    if isinstance(cell, str):
        return None if is_data_uri(cell) else cell
    if isinstance(cell, dict):
        return {key: _plain(value) for key, value in cell.items()}
    if isinstance(cell, Blob | bytes | Image.Image):
        return None
    if isinstance(cell, list | tuple):
        return [_plain(value) for value in cell]
    if isinstance(cell, np.ndarray | np.generic):
        return cell.tolist()
    return float(cell) if isinstance(cell, Number) else cell
