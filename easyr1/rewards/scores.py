"""Reads what a reward function returns."""

import math
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

# A response's scores, with None for an extra key that is not a finite number; or why it has no scores.
Outcome = dict[str, float | None] | str


class ContractError(Exception):
    """The function returned something that no response could excuse. The text continues "The function ..."."""

    def __init__(self, problem: str, index: int | None = None) -> None:
        super().__init__(problem)
        self.index = index  # of the response in its call


def read_batch(results: Any, expected: int) -> list[Outcome]:
    if not isinstance(results, Iterable) or isinstance(results, Mapping | str) or getattr(results, "ndim", 1) == 0:
        raise ContractError(f"returned {reprlib.repr(results)}. Return a list with one score per response.")
    results = list(results)
    if len(results) != expected:
        raise ContractError(f"returned {len(results)} scores for {expected} responses. Return one for each, in order.")
    return [read_score(result, index) for index, result in enumerate(results)]


def read_score(result: Any, index: int) -> Outcome:
    scores = result if isinstance(result, Mapping) else {"overall": result}
    if "overall" not in scores:
        raise ContractError(f"returned the keys {list(scores)}. Add `overall`, the score that is trained on.", index)
    overall = math.nan if scores["overall"] is None else _as_number(scores["overall"])
    if overall is None:
        raise ContractError(f"returned {reprlib.repr(result)}. `overall` must be a single number.", index)
    if not math.isfinite(overall):
        return f"`overall` was {scores['overall']}."
    numbers = {str(name): _as_number(value) for name, value in scores.items()}
    return {name: number if number is not None and math.isfinite(number) else None for name, number in numbers.items()}


def _as_number(value: Any) -> float | None:
    try:
        value = value.item() if hasattr(value, "item") else value  # numpy and torch
        return None if isinstance(value, str | bytes) else float(value)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError, RuntimeError):
        return None
