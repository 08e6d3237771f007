"""A tensor that stays on the disk, and is read a few rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from easyr1.checkpoint.manifest import Damaged

BLOCK_ELEMENTS = 1 << 20


@dataclass(frozen=True, eq=False)
class Weight:
    shape: tuple[int, ...]
    dtype: torch.dtype
    rows: Callable[[int, int], torch.Tensor]  # `tensor[start:stop]`. A scalar is its own only row.

    @property
    def height(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def whole(self) -> torch.Tensor:
        if not self.shape:
            return self.rows(0, 1)
        tensor = torch.empty(self.shape, dtype=self.dtype)
        for start, stop in self.spans():
            tensor[start:stop] = self.rows(start, stop)
        return tensor

    def meta(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def spans(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int]]:
        """Row ranges that each take little memory."""
        stop = self.height if stop is None else stop
        step = max(1, BLOCK_ELEMENTS // max(1, math.prod(self.shape[1:])))
        return ((first, min(first + step, stop)) for first in range(start, stop, step))

    def to(self, dtype: torch.dtype) -> "Weight":
        return Weight(self.shape, dtype, lambda start, stop: self.rows(start, stop).to(dtype))


def in_file(path: Path, offset: int, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]) -> Weight:
    """Read, not mapped: mapped pages would count toward the process's memory until the file is closed."""

    def rows(start: int, stop: int) -> torch.Tensor:
        part = (stop - start, *shape[1:]) if shape else ()
        raw = torch.empty(extent(part, stride) * dtype.itemsize, dtype=torch.uint8)
        if not len(raw):
            return torch.empty(part, dtype=dtype)
        with path.open("rb") as file:
            file.seek(offset + (start * stride[0] * dtype.itemsize if shape else 0))
            if file.readinto(raw.numpy().data) != len(raw):
                raise Damaged(path, "it is cut short")
        return raw.view(dtype).as_strided(part, stride)

    return Weight(shape, dtype, rows)


def extent(shape: tuple[int, ...], stride: tuple[int, ...]) -> int:
    """Elements from a strided tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def assembled(shape: tuple[int, ...], dtype: torch.dtype, pieces: list[tuple[tuple[int, ...], Weight]]) -> Weight:
    """One tensor from pieces that tile it, each given with the index of its first element."""
    if len(pieces) == 1:
        return pieces[0][1]

    def rows(start: int, stop: int) -> torch.Tensor:
        block = torch.empty(stop - start, *shape[1:], dtype=dtype)
        for corner, piece in pieces:
            first, last = max(start, corner[0]), min(stop, corner[0] + piece.height)
            if first < last:
                columns = (slice(at, at + size) for at, size in zip(corner[1:], piece.shape[1:], strict=True))
                block[(slice(first - start, last - start), *columns)] = piece.rows(first - corner[0], last - corner[0])
        return block

    return Weight(shape, dtype, rows)


def deferred(shape: tuple[int, ...], dtype: torch.dtype, locate: Callable[[], Weight]) -> Weight:
    """A weight whose file is not opened until it is read."""
    located = cache(locate)
    return Weight(shape, dtype, lambda start, stop: located().rows(start, stop))


def equal(first: Weight, second: Weight, tolerance: float = 0.0) -> bool:
    """`tolerance` is both absolute and relative."""
    return first.shape == second.shape and all(
        _close(first.rows(*span), second.rows(*span), tolerance) for span in first.spans()
    )


def _close(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    return torch.equal(first, second) or torch.allclose(first.double(), second.double(), tolerance, tolerance)
