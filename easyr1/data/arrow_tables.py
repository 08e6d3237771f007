"""Arrow and Parquet, row by row. Binary cells are not read: each becomes a `Blob` that points into a file."""

import itertools
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from easyr1.data.blobs import Blob
from easyr1.data.cache import cache_path, cannot_write, name_for
from easyr1.data.text_tables import JSON, Number, Rows
from easyr1.files import stamp

_BATCH_ROWS = 64  # few, since a cell may be a whole video


class _MappedArrowFile:
    """A memory-mapped Arrow file. A buffer's address tells its offset in the file, without reading it."""

    def __init__(self, path: Path) -> None:
        self.path = str(path)
        with pa.memory_map(self.path) as file:
            self.buffer = file.read_buffer()

    def batches(self) -> Iterator[pa.RecordBatch]:
        if self.buffer[:6].to_pybytes() == b"ARROW1":
            reader = pa.ipc.open_file(self.buffer)
            return (reader.get_batch(index) for index in range(reader.num_record_batches))
        return iter(pa.ipc.open_stream(self.buffer))

    def blobs(self, array: pa.Array) -> list[Any]:
        """A `Blob` for each cell of a binary array, or the bytes themselves if the file is compressed."""
        _, offsets, data = array.buffers()
        start = data.address - self.buffer.address
        if not 0 <= start < self.buffer.size:  # a compressed file
            return array.to_pylist()
        width = np.int64 if pa.types.is_large_binary(array.type) else np.int32
        edges = np.frombuffer(offsets, width)[array.offset : array.offset + len(array) + 1].tolist()
        return [Blob(self.path, start + low, high - low) for low, high in itertools.pairwise(edges)]


def read_arrow(path: Path) -> Rows:
    file = _MappedArrowFile(path)
    return _rows(file.batches(), file)


def read_parquet(path: Path) -> Rows:
    """The rows of a Parquet file. One with embedded media is read through an Arrow copy in the cache."""
    with path.open("rb") as file:
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        if not any(_holds_bytes(column.type) for column in table.schema_arrow):
            yield from _rows(table.iter_batches(1024), None)
            return
        # Parquet cannot serve one cell without unpacking its neighbours, so workers read an Arrow copy.
        copy = cache_path("tables", name_for((str(path.resolve()), stamp(path.stat()))) + ".arrow")
        if not copy.exists():
            _copy_to_arrow(table, copy)
    yield from read_arrow(copy)


def _copy_to_arrow(table: pq.ParquetFile, path: Path) -> None:
    """Write the table as an Arrow stream, which gets its name only once it is whole.

    It may be larger than memory, so it cannot go through `write_to_cache`.
    """
    partial = path.with_name(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with pa.ipc.new_stream(str(partial), table.schema_arrow) as writer:
                for group in range(table.num_row_groups):
                    for batch in table.iter_batches(_BATCH_ROWS, row_groups=[group]):
                        writer.write_batch(batch)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        if error.errno is None:  # how pyarrow reports a damaged input
            raise
        raise cannot_write(path, error) from error


def _rows(batches: Iterator[pa.RecordBatch], file: _MappedArrowFile | None) -> Rows:
    numbers = itertools.count(1)
    for batch in batches:
        names = batch.schema.names
        for cells in zip(*(_cells(column, file) for column in batch.columns), strict=True):
            yield f"row {next(numbers)}", dict(zip(names, cells, strict=True))


def _holds_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary()) or any(
        _holds_bytes(kind.field(index).type) for index in range(kind.num_fields)
    )


def _cells(array: pa.Array, file: _MappedArrowFile | None) -> list[Any]:
    """An array's cells as Python values. Given the mapped `file`, bytes at any depth become `Blob`s."""
    kind = array.type
    if array.null_count == len(array):
        return [None] * len(array)
    cells: list[Any]
    if file and kind in (pa.binary(), pa.large_binary()):
        cells = file.blobs(array)
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        items = _cells(array.values, file)
        cells = [items[low:high] for low, high in itertools.pairwise(array.offsets.to_pylist())]
    elif pa.types.is_struct(kind) and kind.num_fields:
        names = [field.name for field in kind]
        fields = zip(*(_cells(field, file) for field in array.flatten()), strict=True)
        cells = [dict(zip(names, values, strict=True)) for values in fields]
    elif pa.types.is_float32(kind):  # widening would turn 0.1 into 0.10000000149
        cells = [Number(str(value)) for value in array.to_numpy(zero_copy_only=False)]
    elif getattr(kind, "extension_name", None) == "arrow.json":  # how `datasets` stores cells of mixed types
        cells = [JSON.decode(text) if text else text for text in array.storage.to_pylist()]
    else:
        return array.to_pylist()
    if array.null_count:
        return [cell if valid else None for cell, valid in zip(cells, array.is_valid().to_pylist(), strict=True)]
    return cells
