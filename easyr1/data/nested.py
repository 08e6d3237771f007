"""Columns inside columns, such as verl's `reward_model.ground_truth`."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from easyr1.data.text_tables import JSON, Row


def with_nested(row: Row, columns: Iterable[str]) -> Row:
    """The row, with each dotted column that it holds in nested form also under that name."""
    for column in columns:
        if "." in column and column not in row:
            *outer, name = column.split(".")
            fields = row
            for parent in outer:
                fields = _fields(fields.get(parent))
            if name in fields:
                row = row | {column: fields[name]}
    return row


def column_names(row: Row) -> list[str]:
    """A row's column names, with those one level down as `outer.inner`."""
    return [*row, *(f"{name}.{inner}" for name, cell in row.items() if isinstance(cell, dict) for inner in cell)]


def _fields(cell: Any) -> Row:
    if isinstance(cell, str) and cell.startswith("{"):  # as a CSV holds it
        with suppress(ValueError, RecursionError):
            return JSON.decode(cell)
    return cell if isinstance(cell, dict) else {}


def cell_of(row: Row, column: str) -> Any:
    """The cell in a column, which may be a nested one. None if the row has none."""
    return with_nested(row, [column]).get(column)
