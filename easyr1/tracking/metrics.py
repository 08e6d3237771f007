"""Reward, length and validation metrics of groups of responses, under EasyR1's names."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from easyr1.config.schema import DataConfig
from easyr1.records import Group

Scores = dict[str, float]

# The scores that a failure counts against. Others may belong to some rows only, or be better when lower.
_PENALIZED_KEYS = ("overall", "accuracy")
_SCORE = re.compile(r"val/((reward_score|[^/]+_reward)(_stderr)?|pass@\d+|sft_loss|teacher_kl)")


class LowestScores:
    """The lowest scores of the run so far, or 0 if none was lower. They stand in for a failed response's."""

    def __init__(self) -> None:
        self.lowest: Scores = {}

    def observe(self, groups: Sequence[Group]) -> None:
        """Take in newly scored groups. Call it before their metrics are computed."""
        for group in groups:
            for episode in group.episodes:
                for key in _PENALIZED_KEYS:
                    if key in episode.scores:
                        self.lowest[key] = min(self.lowest.get(key, 0.0), episode.scores[key])

    def failure_scores(self, scored: Sequence[Scores]) -> Scores:
        """The scores of a failure that is averaged with `scored`. It has an accuracy only if one of those does."""
        keys = [key for key in _PENALIZED_KEYS if key == "overall" or any(key in scores for scores in scored)]
        return {key: self.lowest.get(key, 0.0) for key in keys}


def spread(name: str, values: Sequence[float] | np.ndarray) -> dict[str, float]:
    """`name/mean`, `name/max` and `name/min`, or nothing if there are no values."""
    if len(values) == 0:
        return {}
    array = np.asarray(values, dtype=np.float64)
    return {f"{name}/mean": float(array.mean()), f"{name}/max": float(array.max()), f"{name}/min": float(array.min())}


def failures_in(group: Group, n: int) -> int:
    """How many of a group's responses could not be scored. It had `n`, unless a plugin has chosen its size."""
    return (n if group.size is None else group.size) - len(group.episodes)


def reward_metrics(groups: Sequence[Group], n: int, lowest: LowestScores) -> dict[str, float]:
    """Each score's mean, and counts of the responses."""
    scored = [episode.scores for group in groups for episode in group.episodes]
    failures = [lowest.failure_scores(scored)] * sum(failures_in(group, n) for group in groups)
    means = _means(scored + failures)
    counts = {"rollout/responses": len(scored) + len(failures), "rollout/scored_responses": len(scored)}
    counts |= {f"reward_count/{key}": count for key, count in _partial_counts(scored).items()}
    return {f"reward/{key}": mean for key, mean in means.items()} | counts


def mixture_metrics(groups: Sequence[Group], n: int, lowest: LowestScores) -> dict[str, float]:
    """For each set of a mixture: how many prompts were drawn from it, and each score's mean."""
    metrics: dict[str, float] = {}
    for name in dict.fromkeys(group.task.dataset for group in groups if group.task.dataset):
        own = [group for group in groups if group.task.dataset == name]
        metrics[f"data/{name}/prompts"] = len(own)
        for key, mean in reward_metrics(own, n, lowest).items():
            if key.startswith("reward/"):
                metrics[f"reward/{name}/{key.removeprefix('reward/')}"] = mean
    return metrics


def episode_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """An agent's rewards, its episodes' lengths in turns, and the share of its actions that were valid."""
    episodes = [episode for group in groups for episode in group.episodes]
    turns = [turn for episode in episodes for turn in episode.turns]
    return {
        **spread("episode/reward", [episode.reward for episode in episodes]),
        **spread("episode/length", [len(episode.turns) for episode in episodes]),
        "episode/valid_action_ratio": float(np.mean([turn.valid for turn in turns])),
    }


def length_metrics(groups: Iterable[Group], data_config: DataConfig, prefix: str = "") -> dict[str, float]:
    """`response_length/*` and `prompt_length/*`, over responses. The prefix is prepended as it is, such as `val_`."""
    return _lengths([_GroupStats.of(group) for group in groups if group.episodes], data_config, prefix)


def pass_at(k: int, scores: Sequence[float]) -> float:
    """The best score among k responses, averaged over every choice of k.

    For scores of 0 and 1 that is the unbiased pass@k of Chen et al. (2021). In ascending order, a score with `worse`
    others before it is the best in comb(worse, k - 1) of the choices.
    """
    choices = math.comb(len(scores), k)
    return sum(score * (math.comb(worse, k - 1) / choices) for worse, score in enumerate(sorted(scores)))


class ValidationTally:
    """Accumulates validation metrics batch by batch. It keeps only numbers, so the prompts' media can be freed."""

    def __init__(self, data_config: DataConfig, n: int, lowest: LowestScores) -> None:
        self.data_config, self.n, self.lowest = data_config, n, lowest
        self.sets: dict[str, list[_GroupStats]] = defaultdict(list)

    def add(self, name: str, groups: Iterable[Group | None]) -> None:
        """Add groups to the validation set `name`. None stands for a row that could not be loaded."""
        outcomes = self.sets[name]
        for group in groups:
            outcomes.append(_GroupStats.of(group) if group and group.episodes else _UNSCORED)

    def scored(self, name: str) -> int:
        """The number of scored responses in a set."""
        return sum(len(outcome.scores) for outcome in self.sets[name])

    def metrics(self) -> dict[str, float]:
        """The metrics of all rows together and, if there are several sets, of each under `val/<set>/`."""
        pooled = [outcome for outcomes in self.sets.values() for outcome in outcomes]
        metrics = self._scores_with_failures(pooled, "val/") | _lengths(pooled, self.data_config, "val_")
        if len(self.sets) > 1:
            for name, outcomes in self.sets.items():
                prefix = f"val/{name}/"
                metrics |= self._scores_with_failures(outcomes, prefix) | _lengths(outcomes, self.data_config, prefix)
        return metrics

    def _scores_with_failures(self, outcomes: list["_GroupStats"], prefix: str) -> dict[str, float]:
        """Score metrics, with every group filled up to `n` responses by failures."""
        scored = [scores for outcome in outcomes for scores in outcome.scores]
        if not outcomes or (scored and not any(scored)):  # a run without a reward has empty scores
            return {}
        failure = self.lowest.failure_scores(scored)
        responses = self.n * len(outcomes)
        filled = []
        for outcome in outcomes:
            failures = [failure] * (self.n - len(outcome.scores))
            filled.append(replace(outcome, scores=outcome.scores + failures))
        metrics = _score_metrics(filled) | {"responses": responses, "scored_responses": len(scored)}
        metrics |= {f"{key}_count": count for key, count in _partial_counts(scored).items()}
        if len(scored) != responses:
            metrics["failed_responses"] = responses - len(scored)
        return {prefix + name: value for name, value in metrics.items()}


def weighted_over_sets(metrics: dict[str, float], weights: dict[str, float]) -> dict[str, float]:
    """Each `val/<score>` as the weighted mean of `val/<set>/<score>`, over the sets that have it."""
    weighted = {}
    for key in (name.removeprefix("val/") for name in metrics if _SCORE.fullmatch(name)):
        if own := {name: weight for name, weight in weights.items() if f"val/{name}/{key}" in metrics}:
            terms = [weight / sum(own.values()) * metrics[f"val/{name}/{key}"] for name, weight in own.items()]
            weighted[f"val/{key}"] = math.hypot(*terms) if key.endswith("_stderr") else math.fsum(terms)
    return weighted


@dataclass(frozen=True)
class _GroupStats:
    """What the metrics need of one group. Each list is [responses]."""

    scores: list[Scores]
    lengths: list[int]
    truncated: list[bool]  # at the length limit
    prompt_length: int

    @classmethod
    def of(cls, group: Group) -> "_GroupStats":
        return cls(
            [dict(episode.scores) for episode in group.episodes],
            [sum(len(turn.ids) for turn in episode.turns) for episode in group.episodes],
            [episode.turns[-1].finish_reason == "length" for episode in group.episodes],
            len(group.prompt.ids),
        )

    def values(self, key: str) -> list[float]:
        return [scores[key] for scores in self.scores if key in scores]


_UNSCORED = _GroupStats([], [], [], 0)


def _partial_counts(scored: Sequence[Scores]) -> dict[str, int]:
    """For each score that only some of the scored responses have, how many do."""
    counts = Counter(key for scores in scored for key in scores)
    return {key: count for key, count in counts.items() if count < len(scored)}


def _means(responses: Iterable[Scores]) -> Scores:
    """Each score's mean over the responses that have it."""
    values = defaultdict(list)
    for scores in responses:
        for key, value in scores.items():
            values[key].append(value)
    return {key: math.fsum(found) / len(found) for key, found in values.items()}


def _lengths(outcomes: list[_GroupStats], data_config: DataConfig, prefix: str) -> dict[str, float]:
    if not any(outcome.lengths for outcome in outcomes):
        return {}
    prompts = np.array([outcome.prompt_length for outcome in outcomes for _ in outcome.lengths])
    return {
        **spread(f"{prefix}response_length", [length for outcome in outcomes for length in outcome.lengths]),
        f"{prefix}response_length/clip_ratio": float(
            np.mean([flag for outcome in outcomes for flag in outcome.truncated])
        ),
        **spread(f"{prefix}prompt_length", prompts),
        f"{prefix}prompt_length/clip_ratio": float(np.mean(prompts >= data_config.max_prompt_length)),
    }


def _score_metrics(outcomes: list[_GroupStats]) -> dict[str, float]:
    """Mean scores, their standard errors, and pass@k for n and each power of two below it."""
    means = _means(scores for outcome in outcomes for scores in outcome.scores)
    metrics = {"reward_score": means["overall"]} | {f"{key}_reward": mean for key, mean in means.items()}
    # Responses to one prompt are alike, so the prompt is the unit of the standard error.
    for name, key in (("reward_score", "overall"), ("accuracy_reward", "accuracy")):
        per_prompt = [np.mean(outcome.values(key)) for outcome in outcomes if outcome.values(key)]
        if len(per_prompt) > 1:
            metrics[f"{name}_stderr"] = float(np.std(per_prompt, ddof=1) / math.sqrt(len(per_prompt)))
    graded = [outcome.values("accuracy") or outcome.values("overall") for outcome in outcomes]
    n = max(map(len, graded))
    for k in sorted({n, *(2**power for power in range(n.bit_length()))}):
        metrics[f"pass@{k}"] = float(np.mean([pass_at(k, scores) for scores in graded if len(scores) >= k]))
    return metrics
