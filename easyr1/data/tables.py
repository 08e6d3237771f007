"""From an entry of `train_files` or `val_files` to its rows."""

import glob
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from easyr1.data.errors import BadRow, reason
from easyr1.data.splits import default_split, files_of_split, split_of
from easyr1.data.text_tables import Row, Rows, read_csv, read_json
from easyr1.messages import UserError, warn_once

_FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
}
_BOOKKEEPING = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_LFS_POINTER = b"version https://git-lfs"
_SPLIT = re.compile(r"(?P<name>[\w.-]*)(?:\[(?P<start>-?\d+%?)?:(?P<stop>-?\d+%?)?\])?")
_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/[\w.-]+)(?::(?P<subset>[^:]+))?")


class TableFiles(NamedTuple):
    """The files that an entry stands for."""

    names: dict[Path, str]  # each file that is read, and what messages call it
    left_out: list[Path]  # the other tables in its folder
    is_guess: bool = False  # a split was wanted, and these files name none


class RawRow(NamedTuple):
    """A row as its file holds it, or the reason why it cannot be parsed."""

    location: str
    file: str  # as messages call it
    folder: str  # of its table
    cells: Row | BadRow


@dataclass(frozen=True)
class Table:
    """One entry, as `place[@split[start:stop]]`. The place is a file, a folder, a glob pattern or a Hub id."""

    place: str
    split: str = ""
    bounds: tuple[str | None, str | None] = (None, None)

    @classmethod
    def parse(cls, entry: str) -> "Table":
        entry = os.path.expanduser(entry)
        place, at, rest = entry.rpartition("@")
        split = _SPLIT.fullmatch(rest)
        if os.path.exists(entry) or not at or not split:
            return cls(entry)
        return cls(place, split["name"], (split["start"], split["stop"]))

    @property
    def stem(self) -> str:
        """A short name, such as `val` for `data/val.jsonl`."""
        name = os.path.basename(os.path.abspath(self.place)).replace("*", "all")
        return Path(name.removesuffix(".gz")).stem if _format(name) else name.replace(":", "_")

    @property
    def long_name(self) -> str:
        """A name that tells apart tables with the same stem."""
        parent = os.path.basename(os.path.dirname(os.path.abspath(self.place)))
        return f"{self.stem}_{self.split}" if self.split else f"{parent}_{self.stem}"

    @property
    def identity(self) -> tuple[str, str]:
        """The key of this table's header cache."""
        return os.path.abspath(self.place) if os.path.exists(self.place) else self.place, self.split

    def rows(self, files: dict[Path, str], known_columns: Sequence[str]) -> Iterator[RawRow]:
        """The rows of these files, within the entry's slice. `known_columns` help to find a CSV's header."""
        if not any(self.bounds):
            return _read(files, known_columns)
        total = sum(1 for _ in _read(files, known_columns))
        start, stop = (_row_index(bound, total) for bound in self.bounds)
        return islice(_read(files, known_columns), *slice(start, stop).indices(total))

    def files(self, for_validation: bool) -> TableFiles:
        """Find the entry's files, and download a Hub dataset's. `for_validation` picks the default split."""
        path = Path(self.place)
        if path.is_dir():
            return _folder_files(path, self.split, for_validation)
        if path.exists():
            if self.split not in ("", "train"):
                warn_once(f"{path} is one file and has no splits, so @{self.split} takes all of it.")
            return TableFiles({path: self.place}, [], is_guess=self.split not in ("", "train"))
        if matches := sorted(glob.glob(self.place, recursive=True)):
            if self.split not in ("", "train"):
                warn_once(f"{self.place} is a pattern and has no splits, so @{self.split} takes all that it matches.")
            return TableFiles({Path(match): match for match in matches}, [], is_guess=self.split not in ("", "train"))
        hub = _HUB_ID.fullmatch(self.place)
        if not hub or _format(self.place):
            raise UserError(f"{self.place} does not exist, and is not a Hub id such as org/name:subset@split")
        split, files = _hub_files(hub["id"], hub["subset"], self.split, for_validation)
        name = f"{self.place}@{split}"
        return TableFiles({file: f"{name} file {n}" if len(files) > 1 else name for n, file in enumerate(files, 1)}, [])


def _row_index(bound: str | None, total: int) -> int | None:
    """One end of a slice, such as `100` or `-10%`, as an index into `total` rows."""
    if not bound:
        return None
    if bound.endswith("%"):
        return round(total * int(bound[:-1]) / 100)
    return int(bound)


def _format(name: str) -> str | None:
    return _FORMATS.get(Path(name.lower().removesuffix(".gz")).suffix)


def _read(files: dict[Path, str], known_columns: Sequence[str]) -> Iterator[RawRow]:
    for path, name in files.items():
        folder = os.path.dirname(os.path.abspath(path))
        try:
            for place, cells in _read_file(path, known_columns):
                yield RawRow(f"{name} {place}", name, folder, cells)
        except (OSError, ValueError, EOFError, RecursionError, NotImplementedError, zlib.error) as error:
            raise UserError(f"{name} cannot be read as {_format(path.name)}: {reason(error)}") from error


def _read_file(path: Path, known_columns: Sequence[str]) -> Rows:
    kind = _format(path.name)
    if kind is None:
        raise UserError(f"{path} is not a table that can be read. Save it as one of {', '.join(_FORMATS)}")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UserError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its repository")
    if kind == "json":
        return read_json(path)
    if kind == "csv":
        return read_csv(path, known_columns)
    from easyr1.data.arrow_tables import read_arrow, read_parquet

    return read_parquet(path) if kind == "parquet" else read_arrow(path.absolute())


def _folder_files(folder: Path, split: str, for_validation: bool) -> TableFiles:
    """A folder's tables of one split, in the format that most of them have."""
    tables = _tables_in(folder)
    if not tables:
        raise UserError(f"{folder} holds no table ({', '.join(_FORMATS)})")
    files = files_of_split(folder, tables, split, for_validation)
    kind = Counter(_format(file.name) for file in files).most_common(1)[0][0]
    if others := [file.name for file in files if _format(file.name) != kind]:
        warn_once(f"Reading only the {kind} files in {folder}, not {others[0]}. List files to read several formats.")
    names = {file: str(file) for file in files if _format(file.name) == kind}
    is_guess = not split and split_of(files[0].relative_to(folder)) is None
    return TableFiles(names, [file for file in tables if file not in names], is_guess)


def _tables_in(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        wanted = (name for name in names if not name.startswith((".", "cache-")) and name not in _BOOKKEEPING)
        found += [Path(parent, name) for name in wanted if _format(name)]
    return sorted(found)


def _hub_files(name: str, subset: str | None, split: str, for_validation: bool) -> tuple[str, list[Path]]:
    """Download a Hub dataset's split. Returns the split's name and its local files."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, subset)
        split = split or default_split(
            name, list(builder.config.data_files or builder.info.splits or []), for_validation
        )
        stored = (builder.config.data_files or {}).get(split, [])
        if stored and all(_format(file) in ("json", "csv") for file in stored):
            # `datasets` would infer their types, and turn "007" into 7.
            return split, [Path(file) for file in datasets.DownloadManager().download(list(stored))]
        builder.download_and_prepare()
        return split, [Path(file["filename"]) for file in builder.as_dataset(split).cache_files]
    except UserError:
        raise
    except Exception as error:  # the Hub's client, the network and each builder have their own
        raise UserError(f"{name} is not a local path, and loading it from the Hub failed: {reason(error)}") from error
