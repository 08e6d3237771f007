"""Metrics of groups, under EasyR1's names."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from easyr1.config.schema import DataConfig
from easyr1.records import Group
from easyr1.tracking.score_means import LowestScores, Scores


def spread(name: str, values: Sequence[float] | np.ndarray) -> dict[str, float]:
    if len(values) == 0:
        return {}
    array = np.asarray(values, dtype=np.float64)
    return {f"{name}/mean": float(array.mean()), f"{name}/max": float(array.max()), f"{name}/min": float(array.min())}


def reward_metrics(groups: Sequence[Group], n: int, lowest: LowestScores) -> dict[str, float]:
    """Each score's mean, and how many of the groups' `n` responses each were scored."""
    scored = [episode.scores for group in groups for episode in group.episodes]
    means = _means([*scored, *[lowest.of_a_failure(scored)] * (n * len(groups) - len(scored))])
    counts = {"rollout/responses": n * len(groups), "rollout/scored_responses": len(scored)}
    counts |= {f"reward_count/{key}": count for key, count in _partial_counts(scored).items()}
    return {f"reward/{key}": mean for key, mean in means.items()} | counts


def length_metrics(groups: Iterable[Group], data_config: DataConfig, prefix: str = "") -> dict[str, float]:
    """`response_length/*` and `prompt_length/*`, over responses. The prefix is prepended as it is, such as `val_`."""
    return _lengths([_Outcome.of(group) for group in groups if group.episodes], data_config, prefix)


def pass_at(k: int, scores: Sequence[float]) -> float:
    """The mean, over every choice of k responses, of the best score. For scores of 0 and 1 that is unbiased pass@k."""
    choices = math.comb(len(scores), k)
    return sum(score * (math.comb(worse, k - 1) / choices) for worse, score in enumerate(sorted(scores)))


class ValidationTally:
    """Takes groups batch by batch, and keeps only their numbers."""

    def __init__(self, data_config: DataConfig, n: int, lowest: LowestScores) -> None:
        self.data_config, self.n, self.lowest = data_config, n, lowest
        self.sets: dict[str, list[_Outcome]] = defaultdict(list)

    def add(self, name: str, groups: Iterable[Group | None]) -> None:
        """None stands for a row that could not be loaded."""
        self.sets[name] += [_Outcome.of(group) if group and group.episodes else _UNSCORED for group in groups]

    def scored(self, name: str) -> int:
        return sum(len(outcome.scores) for outcome in self.sets[name])

    def metrics(self) -> dict[str, float]:
        """Over all sets together and, if there are several, for each under `val/<set>/`."""
        pooled = [outcome for outcomes in self.sets.values() for outcome in outcomes]
        metrics = self._quality(pooled, "val/") | _lengths(pooled, self.data_config, "val_")
        if len(self.sets) > 1:
            for name, outcomes in self.sets.items():
                prefix = f"val/{name}/"
                metrics |= self._quality(outcomes, prefix) | _lengths(outcomes, self.data_config, prefix)
        return metrics

    def _quality(self, outcomes: list["_Outcome"], prefix: str) -> dict[str, float]:
        if not outcomes:
            return {}
        scored = [scores for outcome in outcomes for scores in outcome.scores]
        failure, responses = self.lowest.of_a_failure(scored), self.n * len(outcomes)
        whole = [replace(each, scores=each.scores + [failure] * (self.n - len(each.scores))) for each in outcomes]
        metrics = _quality(whole) | {"responses": responses, "scored_responses": len(scored)}
        metrics |= {f"{key}_count": count for key, count in _partial_counts(scored).items()}
        if failed := responses - len(scored):
            metrics["failed_responses"] = failed
        return {prefix + name: value for name, value in metrics.items()}


@dataclass(frozen=True)
class _Outcome:
    """A group's numbers. Each list is [responses]."""

    scores: list[Scores]
    lengths: list[int]
    cut: list[bool]
    prompt_length: int

    @classmethod
    def of(cls, group: Group) -> "_Outcome":
        return cls(
            [dict(episode.scores) for episode in group.episodes],
            [sum(len(turn.ids) for turn in episode.turns) for episode in group.episodes],
            [episode.turns[-1].finish_reason == "length" for episode in group.episodes],
            len(group.prompt.ids),
        )

    def values(self, key: str) -> list[float]:
        return [scores[key] for scores in self.scores if key in scores]


_UNSCORED = _Outcome([], [], [], 0)


def _partial_counts(scored: Sequence[Scores]) -> dict[str, int]:
    """For each score that only some of the scored responses have, how many do."""
    counts = Counter(key for scores in scored for key in scores)
    return {key: count for key, count in counts.items() if count < len(scored)}


def _means(responses: Iterable[Scores]) -> Scores:
    values = defaultdict(list)
    for scores in responses:
        for key, value in scores.items():
            values[key].append(value)
    return {key: math.fsum(found) / len(found) for key, found in values.items()}


def _lengths(outcomes: list[_Outcome], data_config: DataConfig, prefix: str) -> dict[str, float]:
    if not any(outcome.lengths for outcome in outcomes):
        return {}
    prompts = np.array([outcome.prompt_length for outcome in outcomes for _ in outcome.lengths])
    return {
        **spread(f"{prefix}response_length", [length for outcome in outcomes for length in outcome.lengths]),
        f"{prefix}response_length/clip_ratio": float(np.mean([cut for outcome in outcomes for cut in outcome.cut])),
        **spread(f"{prefix}prompt_length", prompts),
        f"{prefix}prompt_length/clip_ratio": float(np.mean(prompts >= data_config.max_prompt_length)),
    }


def _quality(outcomes: list[_Outcome]) -> dict[str, float]:
    means = _means(scores for outcome in outcomes for scores in outcome.scores)
    metrics = {"reward_score": means["overall"]} | {f"{key}_reward": mean for key, mean in means.items()}
    # Responses to one prompt are alike, so the prompt is the unit of the standard error.
    for name, key in (("reward_score", "overall"), ("accuracy_reward", "accuracy")):
        per_prompt = [np.mean(values) for outcome in outcomes if (values := outcome.values(key))]
        if len(per_prompt) > 1:
            metrics[f"{name}_stderr"] = float(np.std(per_prompt, ddof=1) / math.sqrt(len(per_prompt)))
    graded = [outcome.values("accuracy") or outcome.values("overall") for outcome in outcomes]
    n = max(map(len, graded))
    for k in sorted({n, *(2**power for power in range(n.bit_length()))}):
        metrics[f"pass@{k}"] = float(np.mean([pass_at(k, scores) for scores in graded if len(scores) >= k]))
    return metrics
