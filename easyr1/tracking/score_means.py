"""How a response that could not be scored enters a mean: it never raises one."""

from collections.abc import Sequence

from easyr1.records import Group

Scores = dict[str, float]

_JUDGED_BY = ("overall", "accuracy")  # other scores may belong to some rows only, or be better when lower


class LowestScores:
    """A failure counts as the lowest score of the run so far, or as 0 if none was lower."""

    def __init__(self) -> None:
        self.lowest: Scores = {}

    def observe(self, groups: Sequence[Group]) -> None:
        for scores in (episode.scores for group in groups for episode in group.episodes):
            for key in _JUDGED_BY:
                if key in scores:
                    self.lowest[key] = min(self.lowest.get(key, 0.0), scores[key])

    def of_a_failure(self, beside: Sequence[Scores]) -> Scores:
        """Only with the keys that the scored responses `beside` it have."""
        keys = [key for key in _JUDGED_BY if key == "overall" or any(key in scores for scores in beside)]
        return {key: min([self.lowest.get(key, 0.0), *(each[key] for each in beside if key in each)]) for key in keys}
