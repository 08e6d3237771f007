"""`experiment_log.jsonl`, in EasyR1's shape: one line per step, with names nested at each slash."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from easyr1.files import write_atomically
from easyr1.tracking.files import LogArchive, append, json_lines, parse_line

LOG_FILE = "experiment_log.jsonl"
INPUTS_FILE = "experiment_inputs.json"  # the tables that were read, and the settings that changed on the way


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turn {"a/b": 1} into {"a": {"b": 1}}.

    Where `a/b` and `a/b/c` both exist, the second keeps a slash: {"a": {"b": ..., "b/c": ...}}.
    """
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        parts, node = name.split("/"), nested
        # Nest down to the first prefix that is a name itself. At the latest, that is the whole name.
        depth = next(depth for depth in range(len(parts)) if "/".join(parts[: depth + 1]) in flat)
        for part in parts[:depth]:
            node = node.setdefault(part, {})
        node["/".join(parts[depth:])] = value
    return nested


def flatten(nested: Mapping[str, Any], separator: str = "/") -> dict[str, Any]:
    """Turn {"a": {"b": 1}} into {"a/b": 1}."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}{separator}{rest}": leaf for rest, leaf in flatten(value, separator).items()}
        else:
            flat[name] = value
    return flat


def read_history(path: Path) -> list[dict[str, Any]]:
    """One flat record per step, in order. Lines of one step are merged, and torn ones left out."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    return _merge_by_step([flatten(record) for record in map(parse_line, lines) if record])


def _merge_by_step(records: Collection[dict[str, Any]]) -> list[dict[str, Any]]:
    steps: dict[int, dict[str, Any]] = {}
    for record in records:
        steps.setdefault(record["step"], {}).update(record)
    return [steps[step] for step in sorted(steps)]


class History:
    """Writes `experiment_log.jsonl`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / LOG_FILE
        self.last_step = -1
        self.unwritten: list[dict[str, Any]] = []  # what a full disk refused goes out with the next step

    def rewind(self, step: int, archive: LogArchive) -> None:
        """Cut the log back to the complete lines up to `step`, for a resume. The rest moves to the archive."""
        content = self.path.read_bytes() if self.path.exists() else b""
        position = end = 0
        for line in content.splitlines(keepends=True):
            position += len(line)
            if record := parse_line(line):
                if record["step"] > step or not line.endswith(b"\n"):
                    break
                end, self.last_step = position, record["step"]
        archive.move_tail(self.path, end)

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """Append a step's line. If the step has one already, the file is rewritten with the metrics merged into it."""
        self.unwritten.append({"step": step, **metrics})
        if min(record["step"] for record in self.unwritten) > self.last_step:
            append(self.path, json_lines(map(nest, _merge_by_step(self.unwritten))))
        else:
            write_atomically(self.path, json_lines(map(nest, _merge_by_step(read_history(self.path) + self.unwritten))))
        self.last_step = max(self.last_step, step)
        self.unwritten.clear()
