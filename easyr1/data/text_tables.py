"""JSONL, JSON and CSV, row by row. Nothing is inferred, so "007" and 1.50 keep their text."""

import csv
import gzip
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from easyr1.data.errors import MAX_ROW_CHARACTERS, BadRow
from easyr1.messages import UserError, warn_once

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row | BadRow]]  # each with its place in the file, such as "line 7"

_WRAPPED_ROWS = re.compile(r'"(data|rows)":\s*\[\s*\{')
_SPACE = re.compile(r"\s*")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # lines


class Number(float):
    """A float that prints as it was written."""

    text: str

    def __new__(cls, text: Any) -> "Number":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __str__(self) -> str:
        return self.text


JSON = json.JSONDecoder(parse_float=Number, strict=False)


def read_json(path: Path) -> Rows:
    """The rows of a file with one object per line or one list of objects, whatever its extension says."""
    with _open(path) as file:
        start = [line.strip() for line in itertools.islice(filter(str.strip, _lines(file, path, cut=True)), 2)]
        file.seek(0)
        if start and _is_one_document(start):
            yield from _json_document("".join(_lines(file, path, cut=True)), path)
            return
        for number, line in enumerate(_lines(file, path), 1):
            if text := line.strip().strip("\ufeff\x1a"):  # joined files keep their byte-order marks
                yield f"line {number}", _json_line(text)


def _is_one_document(start: list[str]) -> bool:
    """Whether a file with these first lines is one document, not a row per line."""
    if len(start) == 2 and start[1].startswith("{") and start[1].endswith("}") and not start[0].endswith(("[", ",")):
        return False
    if len(start) == 1 and _WRAPPED_ROWS.search(start[0]):
        return True
    return start[0].startswith("[") or (start[0].startswith("{") and not start[0].endswith(("}", "},")))


def _json_line(text: str) -> Row | BadRow:
    try:
        return _as_row(JSON.decode(text.removesuffix(",")))
    except json.JSONDecodeError as error:
        return BadRow(f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})")
    except (ValueError, RecursionError) as error:
        return BadRow(f"it is not JSON ({error})")


def _as_row(value: Any) -> Row | BadRow:
    return value if isinstance(value, dict) else BadRow(f"a row is an object with named columns, not {value!r:.40}")


def _json_document(text: str, path: Path) -> Rows:
    """The rows of a whole-file document: a list, an object that wraps a list, or indented objects in a row."""
    values, position = [], 0
    try:
        while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            value, position = JSON.raw_decode(text, position)
            values.append(value)
    except json.JSONDecodeError as error:
        raise UserError(f"{path} line {error.lineno}: it is not JSON ({error.msg.removesuffix(' at')})") from error
    if len(values) == 1 and isinstance(values[0], dict):
        wrapped = [values[0][key] for key in ("data", "rows") if isinstance(values[0].get(key), list)]
        if wrapped:
            values = wrapped[:1]
    rows = itertools.chain.from_iterable(value if isinstance(value, list) else [value] for value in values)
    for number, row in enumerate(rows, 1):
        yield f"row {number}", _as_row(row)


def read_csv(path: Path, known_columns: Sequence[str]) -> Rows:
    """The rows of a CSV or TSV file, with every cell a string.

    `known_columns` help to find the header, and match its names in any case.
    """
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with _open(path) as file:
        lines = _lines(file, path)
        start = list(itertools.islice(lines, _HEADER_WITHIN))
        if not any(map(str.strip, start)):
            return
        skipped, delimiter = _find_header(start, {name.lower() for name in known_columns})
        padded = f"{delimiter} " in start[skipped].strip()
        body = itertools.chain(start[skipped:], lines)
        raw: list[str] = []  # the lines of the row that is being read
        reader = csv.reader(_recording(body, raw), delimiter=delimiter, skipinitialspace=padded, strict=True)
        written: list[str] = []
        while True:
            place = f"line {skipped + reader.line_num + 1}"
            raw.clear()
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:  # where the next row starts is now unknown
                raise UserError(f'{path} {place}: {error}. Close each quoted cell, and write " as ""') from error
            if not written:
                written = [cell.strip() for cell in cells]
                header = _column_names(written, known_columns, path)
            elif [cell.strip(" \ufeff") for cell in cells] == written:
                warn_once(f"{path} repeats its header at {place}. Repeats are left out.", topic=f"header {path}")
            elif "".join(cells).strip().strip("\x1a"):
                _check_for_stray_quotes(raw, len(header), delimiter, f"{path} {place}")
                yield place, _csv_row(header, cells, delimiter)


def _recording(lines: Iterable[str], seen: list[str]) -> Iterator[str]:
    """Yield the lines, and append each to `seen`."""
    for line in lines:
        seen.append(line)
        yield line


def _check_for_stray_quotes(lines: list[str], columns: int, delimiter: str, place: str) -> None:
    """Warn or raise if the lines of one parsed row each look like a row of their own.

    A text that starts with a quote and a later one that ends with one read as a single cell, which swallows the rows
    between them.
    """
    rows = [line for line in lines if line.strip()]
    if len(rows) < 2 or columns < 2 or any(line.count(delimiter) != columns - 1 for line in rows):
        return
    problem = f"{place}: a quoted cell runs over {len(rows)} lines that each look like a row"
    fix = 'If they are rows, quote each cell that holds a ", and write that " as ""'
    if delimiter == "\t" and len(rows) > 2:  # many programs write TSV without quoting, and few texts have tabs
        raise UserError(f"{problem}. {fix}. If it is one cell, save the table as JSONL")
    warn_once(f"{problem}, and is read as one cell. {fix}.", topic="stray quote")


def _find_header(lines: list[str], known: set[str]) -> tuple[int, str]:
    """The header's index and its delimiter. Titles and Excel's `sep=;` may come before it."""

    def likelihood(candidate: tuple[int, str]) -> tuple[bool, bool, int, int]:
        index, delimiter = candidate
        cells = [cell.strip().strip('"').lower() for cell in lines[index].split(delimiter)]
        names = [cell for cell in cells if cell]
        return len(known.intersection(names)) > 1, len(names) > 1, -index, len(names)

    non_blank = [index for index, line in enumerate(lines) if line.strip()]
    return max(itertools.product(non_blank, _DELIMITERS), key=likelihood)


def _column_names(written: list[str], known_columns: Sequence[str], path: Path) -> list[str]:
    """The header's names, with each known column spelled as the config spells it."""
    respelled = {name.lower(): name for name in known_columns if name not in written}
    names = [respelled.get(name.lower(), name) for name in written]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path} has two columns named {repeated[0]!r}. Rename one")
    return names


def _csv_row(header: list[str], cells: list[str], delimiter: str) -> Row | BadRow:
    if any(cells[len(header) :]) or any(header[len(cells) :]):
        fix = f"Quote a cell that holds {delimiter!r} or a line break, and keep the {delimiter!r} of an empty cell"
        return BadRow(f"the header has {len(header)} cells but it has {len(cells)}. {fix}")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _open(path: Path) -> TextIO:
    """A table as a stream of text, since it may be larger than memory. The encodings are those of `decode_text`."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return opener(path, "rt", encoding=encoding)


def _lines(file: TextIO, path: Path, cut: bool = False) -> Iterator[str]:
    """Lines, never more than the limit in memory. A longer one is refused, or with `cut` comes in pieces."""
    number = 0
    try:
        while line := file.readline(MAX_ROW_CHARACTERS + 1):
            number += 1
            if len(line) > MAX_ROW_CHARACTERS and not cut:
                raise UserError(
                    f"{path} line {number} is over the limit of {MAX_ROW_CHARACTERS:,} characters for a row"
                )
            yield line
    except UnicodeDecodeError as error:  # it is about the block that was being read ahead
        number += 1 + error.object.count(b"\n", 0, error.start)
        raise UserError(f"{path} line {number}: it is not UTF-8. Save the file as UTF-8") from None
