"""A step's responses as the learner takes them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from easyr1.learner.learner import BranchScores
from easyr1.learner.objective import Totals
from easyr1.models.head import TokenScores
from easyr1.records import Branch, Group, Trunk

LOG_PROB, ENTROPY, FULL_KL, LOG_KEPT = range(len(TokenScores._fields))


@dataclass
class MiniBatch:
    trunks: list[Trunk]  # what has to be computed
    totals: Totals  # of everything, computed or not


class Batch:
    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        self.trunks = [
            Trunk(group.prompt, [Branch(each.turns[0].ids, each.turns[0].log_probs) for each in group.episodes])
            for group in groups
        ]
        self.branches = branches_of(self.trunks)
        self.entropies: list[np.ndarray] = []

    def mini_batches(self, groups_each: int, skip_inert: bool) -> list[MiniBatch]:
        """Cut before any dealing to ranks. With `skip_inert`, responses without advantage only count in the mean."""
        cuts = [self.trunks[start : start + groups_each] for start in range(0, len(self.trunks), groups_each)]
        batches = []
        for trunks in cuts:
            branches = branches_of(trunks)
            totals = Totals(sum(len(branch.ids) for branch in branches), len(branches))
            if skip_inert:
                trunks = [Trunk(each.prompt, list(filter(has_advantage, each.branches))) for each in trunks]
            batches.append(MiniBatch([trunk for trunk in trunks if trunk.branches], totals))
        if not any(batch.trunks for batch in batches):  # one response still runs, for the log-prob guard
            batches[0].trunks = [Trunk(self.trunks[0].prompt, self.trunks[0].branches[:1])]
        return batches

    def record_old(self, trunks: list[Trunk], scores: BranchScores) -> None:
        """Keep the actor's scores from before the update."""
        for branch, values in zip(branches_of(trunks), _flat(scores), strict=True):
            branch.old_log_probs, branch.full_kl = values[:, LOG_PROB], values[:, FULL_KL]
            branch.engine_gap = values[:, LOG_PROB] - values[:, LOG_KEPT] - branch.engine_log_probs
            self.entropies.append(values[:, ENTROPY])

    def record_reference(self, trunks: list[Trunk], scores: BranchScores) -> None:
        for branch, values in zip(branches_of(trunks), _flat(scores), strict=True):
            branch.ref_log_probs = values[:, LOG_PROB]


def branches_of(trunks: Iterable[Trunk]) -> list[Branch]:
    return [branch for trunk in trunks for branch in trunk.branches]


def has_advantage(branch: Branch) -> bool:
    return branch.advantages is not None and bool(branch.advantages.any())


def _flat(scores: BranchScores) -> list[np.ndarray]:
    return [values for trunk in scores for values in trunk]
