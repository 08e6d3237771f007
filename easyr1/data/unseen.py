"""Finding columns of images or videos that no key names, and that the model would therefore never see."""

import re
from collections.abc import Collection
from typing import Any

from PIL import Image

from easyr1.config.schema import DataConfig
from easyr1.data.blobs import Blob
from easyr1.data.columns import ignored_column, named_columns
from easyr1.data.images import is_image
from easyr1.data.media_cells import entries, is_data_uri, names_a_file, place_in
from easyr1.data.text_tables import Row
from easyr1.records import MediaKind

_VIDEO_START = re.compile(rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI ", re.DOTALL)  # MP4 and MOV, Matroska, AVI


class UnseenMedia:
    """Spots media in columns that no config key names."""

    def __init__(self, config: DataConfig, model_takes: Collection[MediaKind]) -> None:
        self._media_keys: dict[MediaKind, str] = {"image": config.image_key, "video": config.video_key}
        self._used, self._model_takes = named_columns(config), model_takes
        self._embedded: dict[str, MediaKind | None] = {}  # by column, since telling takes a read

    def media_column(self, row: Row, kind: MediaKind, by_content: bool = True) -> str | None:
        """A column that holds this kind of media, though no key names it: by its name, or else by its content."""
        for column, cell in row.items():
            if column in self._used:
                continue
            if re.fullmatch(rf"{kind}(s|_path|_?\d+)?", column):
                if entries(cell):
                    return column
            elif by_content and self._holds(kind, column, cell):
                return column
        return None

    def require_all_shown(self, row: Row, shown: list[str]) -> None:
        """Refuse a media column that is not used. `shown` has the kind of each marker in the row's prompt."""
        for kind, key in self._media_keys.items():
            if entries(row.get(key)) or kind in shown:
                continue
            if column := self.media_column(row, kind, by_content=not shown and kind in self._model_takes):
                fix = f"name it in data.{kind}_key, or join several into one list with data.row_transform"
                fix = f"to show it, {fix}, and write <{kind}> in the prompt"
                raise ignored_column(column, fix if kind in self._model_takes else f"this model takes no {kind}s")

    def _holds(self, kind: MediaKind, column: str, cell: Any) -> bool:
        """Whether a cell's first item is such a medium, by its file name or its first bytes."""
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
