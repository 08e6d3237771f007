"""Intervals and paired tests. The unit is always the prompt, since responses to one prompt are alike."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy import stats

_FLIPS, _FLIPS_AT_ONCE = 20_000, 500
_ANSWER = re.compile(
    r".*(?:<answer>(.*?)</answer>|\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}|answer:([^\n]*))", re.DOTALL
)
_ANSWER_CHARACTERS = 2000  # at a response's end, in which its answer is looked for


def mean_interval(values: np.ndarray) -> tuple[float, float] | None:
    """A 95% interval for the mean of [prompts] values, or None for a single one.

    For values of 0 and 1 it is Wilson's, which does not shrink to nothing when all are right. Otherwise it is
    Student's, cut off at 0 and 1 if every value lies between those.
    """
    if (count := len(values)) < 2:
        return None
    if np.isin(values, (0, 1)).all():
        low, high = stats.binomtest(int(values.sum()), count).proportion_ci(method="wilson")
        return float(low), float(high)
    interval = student_interval(values)
    if interval and values.min() >= 0 and values.max() <= 1:
        return max(0.0, interval[0]), min(1.0, interval[1])
    return interval


def student_interval(values: np.ndarray) -> tuple[float, float] | None:
    if (freedom := len(values) - 1) < 1:
        return None
    half = float(stats.t.ppf(0.975, freedom) * stats.sem(values))
    return float(values.mean()) - half, float(values.mean()) + half


def paired_p_value(differences: np.ndarray) -> float:
    """The two-sided chance of a mean difference this large if the two models were alike: a sign-flip test.

    Where every change has one size, as with right and wrong, it is exact, and is McNemar's test.
    """
    changes = differences[np.abs(differences) > 1e-12]
    if not len(changes):
        return 1.0
    if np.allclose(np.abs(changes), abs(changes[0])):
        return float(stats.binomtest(int((changes > 0).sum()), len(changes)).pvalue)
    test = stats.permutation_test(
        (changes,), np.mean, permutation_type="samples", n_resamples=_FLIPS, batch=_FLIPS_AT_ONCE, rng=0
    )
    return float(test.pvalue)


def holm(p_values: Sequence[float]) -> list[float]:
    """The p-values, corrected for being many (Holm, 1979). Of twenty slices, one would otherwise pass by chance."""
    corrected, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values)):
        highest = corrected[index] = max(highest, min(1.0, (len(p_values) - rank) * p_values[index]))
    return corrected


def final_answer(response: str) -> str:
    """What a response votes for: its last `<answer>`, `\\boxed{}` or `Answer:`, or else all of it, loosely spelled."""
    text = response[-_ANSWER_CHARACTERS:].casefold()
    match = _ANSWER.match(text)
    answer = next(group for group in match.groups() if group is not None) if match else text
    return "".join(answer.split()).strip("$*").rstrip(".")


def majority_score(answers: Sequence[str], scores: Sequence[float]) -> float:
    """The mean score of the responses that give the commonest answer. Answers that tie share the vote."""
    by_answer = defaultdict(list)
    for answer, score in zip(answers, scores, strict=True):
        by_answer[answer].append(score)
    most = max(map(len, by_answer.values()))
    return float(np.mean([own for own in by_answer.values() if len(own) == most]))
