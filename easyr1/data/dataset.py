"""The training and validation sets. Every fault that can be known before step 1 is reported here, together."""

import pickle
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from easyr1.config.schema import Config, DataConfig
from easyr1.data.faults import capped_listing
from easyr1.data.lengths import prompt_length
from easyr1.data.scan import Findings, Scanner
from easyr1.data.tables import Table
from easyr1.messages import UserError, log
from easyr1.models.prompt_format import PromptFormat
from easyr1.records import Task

_FAULTS_SHOWN = 50
_DROPS_SHOWN = 5


class TaskSet:
    """The usable rows of a set, in the order of their files."""

    def __init__(self, found: Findings, prompt_format: PromptFormat) -> None:
        self._tasks = found.tasks
        self._format = prompt_format
        self.fingerprint: str = found.content.hexdigest()
        self.dropped: list[tuple[str, str]] = [*found.row_faults, *found.overlong, *found.left_out]

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, index: int) -> Task:
        return pickle.loads(self._tasks[index])

    def __iter__(self) -> Iterator[Task]:
        return map(pickle.loads, self._tasks)

    @cached_property
    def lengths(self) -> list[int]:
        """Prompt tokens of each row."""
        return [prompt_length(task.messages, [ref.shape for ref in task.media], self._format) for task in self]


@dataclass(frozen=True)
class Datasets:
    train: TaskSet
    validation: dict[str, TaskSet]


def load_datasets(config: Config, prompt_format: PromptFormat) -> Datasets:
    data = config.data
    scanner = Scanner(config, prompt_format)
    train = scanner.scan("train", _listed(data.train_files))
    validation = {name: scanner.scan(f"val/{name}", [entry]) for name, entry in _named(data.val_files).items()}
    sets = [train, *validation.values()]

    faults = [fault for found in sets for fault in found.table_faults]
    columns = {column: None for found in sets for column in found.columns}
    if scanner.reader.template and columns:
        faults += scanner.reader.template.unknown_variables(columns)
    _refuse_faults(faults, sets, data)
    for found in sets:
        _report(found)
    return Datasets(
        TaskSet(train, prompt_format), {name: TaskSet(found, prompt_format) for name, found in validation.items()}
    )


def _listed(entries: str | list[str]) -> list[str]:
    return [entry for entry in ([entries] if isinstance(entries, str) else entries) if entry]


def _named(entries: list[str] | dict[str, str]) -> dict[str, str]:
    """A distinct name for each validation set. Names go into metric names, which nest at each "/"."""
    if isinstance(entries, dict):
        pairs = [(str(name), entry) for name, entry in entries.items() if entry]
    else:
        tables = [(Table.parse(entry), entry) for entry in _listed(entries)]
        stems = Counter(table.stem for table, _ in tables)
        pairs = [(table.stem if stems[table.stem] == 1 else table.long_name, entry) for table, entry in tables]
    named: dict[str, str] = {}
    for name, entry in pairs:
        name = unique = name.replace("/", "_")
        for number in range(2, len(pairs) + 2):
            if unique in named:
                unique = f"{name}_{number}"
        named[unique] = entry
    return named


def _lines(rows: list[tuple[str, str]]) -> list[str]:
    return [f"{location}: {reason}" for location, reason in rows]


def _refuse_faults(faults: list[str], sets: list[Findings], data: DataConfig) -> None:
    heading = "The data cannot be used as it is:"
    bad_rows = [line for found in sets for line in _lines(found.row_faults)]
    if bad_rows and data.on_bad_row == "error":
        if not faults and all(found.tasks for found in sets if found.rows):
            heading = "Some rows are faulty. Mend them, or set data.on_bad_row=skip to go on without them:"
        faults = faults + bad_rows
    if not faults:
        for found in sets:
            if found.rows and not found.tasks:
                faults += [
                    f"no row of {found.name} is left",
                    *_lines(found.row_faults + found.overlong + found.left_out),
                ]
    if faults:  # one file may serve as two sets
        raise UserError(capped_listing(heading, list(dict.fromkeys(faults)), _FAULTS_SHOWN))


def _report(found: Findings) -> None:
    of_all = f"of {found.rows:,} rows of {found.name}"
    for rows, kind in ((found.row_faults, "faulty"), (found.overlong, "too long")):
        if rows:
            log.warning(capped_listing(f"Skipping {len(rows):,} {of_all} as {kind}:", _lines(rows), _DROPS_SHOWN))
    if found.left_out:
        log.info(f"data.row_transform left out {len(found.left_out):,} {of_all}.")
    if found.thinned:
        log.warning(f"Thinned the clips in {found.thinned:,} {of_all} to fit data.max_prompt_length.")
    if found.shortened:
        log.warning(f"Shortened the text in {found.shortened:,} {of_all} to fit data.max_prompt_length.")
