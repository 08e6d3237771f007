"""Warnings about columns that look as if the model should see them, and that it does not."""

import re
from collections.abc import Collection
from typing import Any

from PIL import Image

from easyr1.config.schema import DataConfig
from easyr1.data.blobs import Blob
from easyr1.data.images import is_image
from easyr1.data.media_cells import entries, is_data_uri, names_a_file, place_in
from easyr1.data.text_tables import Row
from easyr1.messages import warn_once
from easyr1.records import MediaKind

_VIDEO_START = re.compile(rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI ", re.DOTALL)  # MP4 and MOV, Matroska, AVI


class UnseenColumns:
    def __init__(self, config: DataConfig, model_takes: Collection[MediaKind], in_template: Collection[str]) -> None:
        self._media_keys: dict[MediaKind, str] = {"image": config.image_key, "video": config.video_key}
        keys = (config.prompt_key, config.answer_key, *self._media_keys.values())
        self._used = {*keys, *(key.partition(".")[0] for key in keys)}
        self._model_takes, self._in_template = model_takes, in_template
        self._embedded: dict[str, MediaKind | None] = {}  # by column, since telling takes a read

    def media_column(self, row: Row, kind: MediaKind, by_content: bool = True) -> str | None:
        """A column that holds such media, though no key names it."""
        for column, cell in row.items():
            if column not in self._used:
                has_usual_name = column in (kind, f"{kind}s", f"{kind}_path")
                if entries(cell) if has_usual_name else by_content and self._holds(kind, column, cell):
                    return column
        return None

    def warn_of_media(self, row: Row, shown: list[str]) -> None:
        for kind, key in self._media_keys.items():
            if key not in row and kind not in shown and (column := self.media_column(row, kind, not shown)):
                fix = f"Set data.{kind}_key and add <{kind}>" if kind in self._model_takes else f"It takes no {kind}s"
                warn_once(f"The model never sees the column {column!r}. {fix}.")

    def warn_of_text(self, row: Row, prompt: str) -> None:
        if "options" in row and "options" not in self._in_template:
            options = [*row["options"].values()] if type(row["options"]) is dict else row["options"]
            if not all(str(each) in prompt for each in entries(options)):
                warn_once("Rows have an 'options' column that the model never sees. Use it in data.format_prompt.")
        if "tools" not in self._in_template and "tools" not in self._used and entries(row.get("tools")):
            warn_once("Rows have a 'tools' column that the model never sees. Use it in data.format_prompt.")
        hidden = "content" in self._in_template and "row" not in self._in_template and "content" not in self._used
        if hidden and "content" in row:
            warn_once(
                "In data.format_prompt, {{ content }} is the prompt, so the column 'content' is hidden. Write "
                "{{ row.content }} for that."
            )

    def _holds(self, kind: MediaKind, column: str, cell: Any) -> bool:
        while type(cell) is list and cell:
            cell = cell[0]
        place = place_in(cell)
        if isinstance(place, str):
            return place.startswith(f"data:{kind}/") if is_data_uri(place) else names_a_file(kind, place)
        if not isinstance(place, Blob | bytes | Image.Image):
            return False
        if column not in self._embedded:
            self._embedded[column] = _kind_of(place)
        return self._embedded[column] == kind


def _kind_of(place: Blob | bytes | Image.Image) -> MediaKind | None:
    if isinstance(place, Image.Image) or is_image(place):
        return "image"
    if isinstance(place, Blob):
        with place.open() as file:
            place = file.read(12)
    return "video" if _VIDEO_START.match(place) else None
