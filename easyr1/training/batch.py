"""A step's responses as the learner takes them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from easyr1.learner.learner import BranchScores
from easyr1.learner.objective import Totals
from easyr1.models.head import TokenScores
from easyr1.records import Branch, Episode, Group, Trunk, Turn

LOG_PROB, ENTROPY, FULL_KL, LOG_KEPT = range(len(TokenScores._fields))


@dataclass
class MiniBatch:
    trunks: list[Trunk]  # what has to be computed
    totals: Totals  # of everything, computed or not


class Batch:
    def __init__(self, step: int, groups: list[Group]) -> None:
        self.step, self.groups = step, groups
        turns = (turn for group in groups for episode in group.episodes for turn in episode.turns)
        self.branch_of: dict[Turn, Branch] = {turn: Branch(turn.ids, turn.log_probs) for turn in turns}
        self.branches = list(self.branch_of.values())
        self.trunks_by_group = [self._trunks(group) for group in groups]
        self.trunks = [trunk for trunks in self.trunks_by_group for trunk in trunks]
        self.entropies: list[np.ndarray] = []

    def _trunks(self, group: Group) -> list[Trunk]:
        """One for each distinct prompt that starts afresh. A plain group has one."""
        trunks: dict[object, Trunk] = {}
        for episode in group.episodes:
            root = episode.turns[0].prompt
            for turn in episode.turns:
                root = root if turn.prompt.extends(root) else turn.prompt
                branch = self.branch_of[turn]
                branch.prompt = turn.prompt if len(turn.prompt.ids) > len(root.ids) else None
                trunks.setdefault(root.content, Trunk(root, [])).branches.append(branch)
        return list(trunks.values())

    def branches_in(self, episode: Episode) -> list[Branch]:
        return [self.branch_of[turn] for turn in episode.turns]

    def spread_over(self, episode: Episode, field: str, values: np.ndarray) -> None:
        """Give each of an episode's branches its part of one value per token."""
        branches = self.branches_in(episode)
        for branch, part in zip(branches, np.split(values, np.cumsum([len(b.ids) for b in branches])), strict=False):
            setattr(branch, field, part)

    def mini_batches(self, groups_each: int, skip_inert: bool) -> list[MiniBatch]:
        """Cut before any dealing to ranks. With `skip_inert`, responses without advantage only count in the mean."""
        batches = []
        # A step that is sized in turns has any number of groups, and a small remainder would get a whole update.
        for part in np.array_split(range(len(self.groups)), max(1, round(len(self.groups) / groups_each))):
            trunks = [trunk for index in part for trunk in self.trunks_by_group[index]]
            totals = Totals.of(branches_of(trunks))
            if skip_inert:
                trunks = [Trunk(each.prompt, list(filter(has_advantage, each.branches))) for each in trunks]
            batches.append(MiniBatch([trunk for trunk in trunks if trunk.branches], totals))
        if not any(batch.trunks for batch in batches):  # one response still runs, for the log-prob guard
            batches[0].trunks = [Trunk(self.trunks[0].prompt, self.trunks[0].branches[:1])]
        return batches

    def record_old(self, trunks: list[Trunk], scores: BranchScores) -> None:
        """Keep the actor's scores from before the update."""
        for branch, values in paired(trunks, scores):
            branch.old_log_probs, branch.full_kl = values[:, LOG_PROB], values[:, FULL_KL]
            branch.engine_gap = values[:, LOG_PROB] - values[:, LOG_KEPT] - branch.engine_log_probs
            self.entropies.append(values[:, ENTROPY])

    def record_reference(self, trunks: list[Trunk], scores: BranchScores) -> None:
        for branch, values in paired(trunks, scores):
            branch.ref_log_probs = values[:, LOG_PROB]


def branches_of(trunks: Iterable[Trunk]) -> list[Branch]:
    return [branch for trunk in trunks for branch in trunk.branches]


def has_advantage(branch: Branch) -> bool:
    return branch.advantages is not None and bool(branch.advantages.any())


def paired(trunks: list[Trunk], scores: BranchScores) -> list[tuple[Branch, np.ndarray]]:
    return list(zip(branches_of(trunks), (values for trunk in scores for values in trunk), strict=True))
