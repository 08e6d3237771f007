"""How logs reach the disk: strict JSON lines, whole writes, and setting old ones aside."""

import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


def plain(value: Any) -> Any:
    """A copy that strict JSON can hold. NaN and infinities become None, and unknown types their text."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def json_lines(records: Iterable[Any]) -> bytes:
    return b"".join(encode(json.dumps(plain(record), ensure_ascii=False) + "\n") for record in records)


def parse_line(line: bytes) -> dict[str, Any] | None:
    """The record on a line, or None if the line is torn or has no step."""
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None


def append(path: Path, data: bytes) -> None:
    """Add all of it, durably, or none of it: a full disk must not leave half a line for the next to follow."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        start, written = file.tell(), 0
        try:
            while written < len(data):
                written += file.write(data[written:])
            os.fsync(file.fileno())
        except BaseException:
            file.truncate(start)
            raise


def replace(path: Path, data: bytes) -> None:
    """A reader, or a run that follows a crash, sees either the old content or the new."""
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    try:
        append(draft, data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def unused(folder: Path, stem: str) -> Path:
    return next(path for number in itertools.count(1) if not (path := folder / f"{stem}.{number}").exists())


def step_file(folder: Path, step: int, split: str) -> Path:
    return folder / "step_{}.{}.jsonl".format(step, re.sub(r"[^\w-]", "_", split)[:50])


def step_files(folder: Path) -> list[tuple[int, str, Path]]:
    """(step, split as the file's name spells it, path), in order."""
    matches = ((re.fullmatch(r"step_(\d+)\.(.*)\.jsonl", path.name), path) for path in folder.glob("step_*"))
    return sorted((int(match[1]), match[2], path) for match, path in matches if match)


class Attic:
    """The numbered folder that takes the logs this run would otherwise overwrite. It is made when first needed."""

    def __init__(self, run_folder: Path) -> None:
        self.run_folder = run_folder
        self.folder = unused(run_folder, "old_logs")

    def take(self, path: Path) -> None:
        if path.exists():
            target = self.folder / path.relative_to(self.run_folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(unused(target.parent, target.name) if target.exists() else target)

    def take_tail(self, path: Path, start: int) -> None:
        """Move what follows byte `start`."""
        if path.exists() and path.stat().st_size > start:
            append(self.folder / path.relative_to(self.run_folder), path.read_bytes()[start:])
            os.truncate(path, start)

    def take_steps_after(self, folder: Path, last: int) -> None:
        for step, _, path in step_files(folder):
            if step > last:
                self.take(path)
