"""An evaluation's rows as tables: for a terminal, in Markdown and as CSV."""

import csv
import io
import json
import re
from itertools import groupby
from typing import Any, NamedTuple

from easyr1.preflight.text import printable

_MOST_CHARACTERS = 60  # of a cell in a terminal
_LEGEND = (
    "Intervals hold the mean with 95% confidence, over prompts. Each model is compared with the first on the same "
    "prompts, and p is corrected for the number of comparisons in its table. `noise` means that these prompts cannot "
    "tell the two apart, not that they are equal."
)


def legend(sampling: dict[str, Any], models: list[dict[str, Any]]) -> str:
    """How to read the tables, how the responses were sampled, and which models were trained on other prompts."""
    settings = ", ".join(f"{name} {value}" for name, value in sampling.items() if value not in ((), []))
    unlike = [
        f"{model['label']} was trained with another {', '.join(model['trained_with'])}."
        for model in models
        if model["trained_with"]
    ]
    return " ".join([_LEGEND, f"Sampled with {settings}.", *unlike])


class ResultTable(NamedTuple):
    title: str
    headings: list[str]
    cells: list[list[str]]


def result_tables(rows: list[dict[str, Any]]) -> list[ResultTable]:
    """A table for each set, and one for each column that it is split by."""
    tables = []
    for (name, column), members in groupby(rows, lambda row: (row["set"], row["by"])):
        shown = [_shown(row) for row in members]
        fullest = max(shown, key=len)
        headings = list(fullest)
        cells = [[row.get(heading, "") for heading in headings] for row in shown]
        headings[0] = column or headings[0]
        tables.append(ResultTable(f"{name}, by {column}" if column else name, headings, cells))
    return tables


def _shown(row: dict[str, Any]) -> dict[str, str]:
    def with_interval(value: float, interval: list[float] | None, sign: str = "") -> str:
        return f"{value:{sign}.3f}" + (f" ({interval[0]:{sign}.3f} to {interval[1]:{sign}.3f})" if interval else "")

    shown = {"value": row["value"]} if row["by"] else {}
    shown |= {"model": row["model"], "prompts": f"{row['prompts']:,}"}
    if row.get("left_out"):
        shown["left out"] = f"{row['left_out']:,}"
    shown[row["score"]] = with_interval(row["mean"], row["interval"])
    if "verdict" in row:  # next to the score, since the last columns may be off the screen
        shown["difference"] = with_interval(row["difference"], row["difference_interval"], "+")
        shown |= {"p": f"{row['corrected_p_value']:.2g}", "verdict": row["verdict"]}
    for name in ("overall", *(name for name in row if name.startswith("pass@")), "majority"):
        if name in row and name not in shown:
            shown[name] = f"{row[name]:.3f}"
    shown["tokens"] = "" if row["length"] is None else f"{row['length']:.1f}"
    shown |= {"cut off": f"{row['cut_off']:,}", "unscored": f"{row['unscored']:,}"}
    return shown


def as_text(tables: list[ResultTable]) -> str:
    lines = []
    for title, headings, cells in tables:
        rows = [[printable(cell, _MOST_CHARACTERS) for cell in row] for row in (headings, *cells)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += [printable(title), *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), ""]
    return "\n".join(lines)


def as_markdown(tables: list[ResultTable], models: list[dict[str, Any]], notes: str) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~#$!])", r"\\\1", printable(text))

    lines = []
    sources = ResultTable("Models", ["model", "path"], [[model["label"], model["path"]] for model in models])
    for title, headings, cells in (*tables, sources):
        heading, *rows = ("| " + " | ".join(map(escaped, row)) + " |" for row in (headings, *cells))
        lines += [f"## {escaped(title)}", "", heading, "|---" * len(headings) + "|", *rows, ""]
    return "\n".join([*lines, _LEGEND + escaped(notes.removeprefix(_LEGEND)), ""])


def as_csv(rows: list[dict[str, Any]], sampling: dict[str, Any]) -> str:
    """One line per row, with every figure unrounded, and with how its responses were sampled."""
    flat = []
    for row in rows:
        line: dict[str, Any] = {}
        cells: dict[str, Any] = {**row, **sampling, "stop": json.dumps(sampling["stop"])}
        for name, value in cells.items():
            if name.endswith("interval"):
                line[f"{name}_low"], line[f"{name}_high"] = value or (None, None)
            else:  # a spreadsheet would run a text that begins like a formula
                line[name] = f"'{value}" if isinstance(value, str) and re.match(r"[=+@\t\r-]", value) else value
        flat.append(line)
    file = io.StringIO()
    writer = csv.DictWriter(file, list(dict.fromkeys(name for line in flat for name in line)))
    writer.writeheader()
    writer.writerows(flat)
    return file.getvalue()
