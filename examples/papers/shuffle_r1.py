"""Shuffle-R1 (arXiv 2508.05612): train on the pairs of responses that contrast most, and on the best of those twice.

Authors' code: github.com/xiaomi-research/shuffle-r1 at 31d3ff0. As there, only the drawn responses are scored, and the
mini-batches shrink to match. Unlike there, the number of pairs follows from `worker.rollout.n`.
"""

import math
from dataclasses import dataclass

import numpy as np

from easyr1.api import Plugin


@dataclass
class ShuffleR1(Plugin):
    kept_share: float = 0.5  # of each group's pairs, from the outside in
    draws: int = 8

    def select(self, groups, step):
        pairs = []
        for group in groups:
            ranked = sorted(group, key=lambda response: -response.advantages.mean())
            kept = math.ceil(self.kept_share * (len(ranked) // 2))
            pairs += [(ranked[place], ranked[-1 - place]) for place in range(kept)]
        # The small term lets a step be drawn in which most groups tie.
        weights = np.array(
            [abs(best.advantages.mean()) + abs(worst.advantages.mean()) + 1e-6 for best, worst in pairs], float
        )
        chosen = []
        for _ in range(draws := min(self.draws, len(pairs))):
            for index in step.rng.choice(len(pairs), len(pairs) // draws, replace=False, p=weights / weights.sum()):
                chosen += pairs[index]
        return chosen
