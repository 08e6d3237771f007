"""Dealing work out by cost, and putting the answers back in order."""

import heapq
from collections.abc import Sequence
from typing import Any


def deal(costs: Sequence[float], hands: int) -> list[list[int]]:
    """Indices for each hand, in order. The dearest goes first, to the lightest hand."""
    loads = [(0.0, hand) for hand in range(hands)]
    dealt: list[list[int]] = [[] for _ in range(hands)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, hand = loads[0]
        heapq.heapreplace(loads, (load + costs[index], hand))
        dealt[hand].append(index)
    return [sorted(hand) for hand in dealt]


def in_order(hands: list[list[int]], answers: Sequence[Sequence[Any]]) -> list[Any]:
    pairs = (pair for hand, answer in zip(hands, answers, strict=True) for pair in zip(hand, answer, strict=True))
    return [value for _, value in sorted(pairs, key=lambda pair: pair[0])]
