"""The order of the training rows: which one each draw of an endless run takes."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from easyr1.config.schema import Config
from easyr1.config.sets import sets_of
from easyr1.data.dataset import TaskSet
from easyr1.seeds import derive_seed

_HALF = Fraction(1, 2)


@lru_cache(maxsize=64)
def _epoch_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    # The legacy generator, since numpy promises that its stream never changes and checkpoints store a place in it.
    return np.random.RandomState([seed % 2**32, epoch]).permutation(rows).astype(np.uint32)


def turns_of(weights: dict[str, Fraction], number: int) -> tuple[str, dict[str, int]]:
    """The set that a draw goes to, and how many of the draws before it went to each.

    A set of weight w takes its turns at the times 0.5/w, 1.5/w and so on, so every batch has close to its exact share.
    With the weights 3 and 1, the draws go to a a b a, a a b a, and so on.
    """
    # By this time at most `number` turns have been taken, and only a few are left to count one by one.
    time = Fraction(max(0, number - len(weights))) / sum(weights.values())
    counts = {name: math.floor(time * weight + _HALF) for name, weight in weights.items()}
    while True:
        upcoming = min(weights, key=lambda name: (counts[name] + _HALF) / weights[name])
        if sum(counts.values()) == number:
            return upcoming, counts
        counts[upcoming] += 1


class Period(NamedTuple):
    """The draws for which one choice of a mixture's weights holds. A resume with other weights begins another."""

    weights: dict[str, Fraction]
    first_draw: int
    drawn_before: dict[str, int]  # from each set


class RowOrder:
    """Each set goes through shuffled epochs of its own, and the sets of a mixture take turns by their weights."""

    def __init__(self, config: Config, tasks: TaskSet) -> None:
        self.shuffle, self.seed = config.data.shuffle, config.data.seed
        self.parts = tasks.parts or {"": range(len(tasks))}
        self.weights = {own.name: Fraction(str(own.weight or 1)) for own in sets_of(config, "train_files")}
        # Earlier periods are kept, since a paused draw finds its row by its number.
        self.periods = [Period(self.weights, 0, dict.fromkeys(self.parts, 0))]

    def index(self, number: int) -> int:
        """The index in the `TaskSet` of a draw's task."""
        name, seed, place = "", self.seed, number
        if name not in self.parts:
            period = next(period for period in reversed(self.periods) if period.first_draw <= number)
            name, counts = turns_of(period.weights, number - period.first_draw)
            seed, place = derive_seed(self.seed, name), period.drawn_before[name] + counts[name]
        part = self.parts[name]
        epoch, index = divmod(place, len(part))
        return part[int(_epoch_order(len(part), seed, epoch)[index]) if self.shuffle else index]

    def stored_periods(self) -> list[dict[str, Any]] | None:
        """A mixture's periods as JSON, or None for a single set."""
        if "" in self.parts:
            return None
        return [
            period._asdict() | {"weights": {name: str(weight) for name, weight in period.weights.items()}}
            for period in self.periods
        ]

    def restore(self, periods: list[dict[str, Any]] | None, position: int) -> None:
        """`position` is the next draw. With other weights, each set continues from the row that it had reached."""
        if periods is None:
            return
        self.periods = [
            Period(**stored)._replace(weights={name: Fraction(weight) for name, weight in stored["weights"].items()})
            for stored in periods
        ]
        last = self.periods[-1]
        if last.weights != self.weights:
            _, counts = turns_of(last.weights, position - last.first_draw)
            drawn = {name: last.drawn_before[name] + count for name, count in counts.items()}
            self.periods.append(Period(self.weights, position, drawn))
