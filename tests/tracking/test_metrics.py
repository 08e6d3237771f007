import gc
import itertools
import weakref

import numpy as np
import pytest

from easyr1.config.schema import DataConfig
from easyr1.tracking.metrics import LowestScores, ValidationTally, length_metrics, pass_at, reward_metrics, spread
from tests.tracking.builders import group

DATA = DataConfig(max_prompt_length=9, max_response_length=8)


def tally(n=2, **sets):
    result = ValidationTally(DATA, n, LowestScores())
    for name, groups in sets.items():
        for one_group in groups:
            result.add(name, [one_group])
    return result.metrics()


def test_a_score_is_averaged_over_the_responses_that_have_it():
    groups = [group([{"overall": 1, "iou": 0.5}, 0]), group([{"overall": 0.5, "iou": 0.25}, 0.5])]
    counts = {"rollout/responses": 4, "rollout/scored_responses": 4, "reward_count/iou": 2}
    assert reward_metrics(groups, 2, LowestScores()) == {"reward/overall": 0.5, "reward/iou": 0.375, **counts}


def test_a_failed_response_counts_as_the_lowest_score_observed():
    groups, lowest = [group([-3, 1]), group([2])], LowestScores()
    lowest.observe(groups)
    assert reward_metrics(groups, 2, lowest)["reward/overall"] == (-3 + 1 + 2 - 3) / 4


def test_lengths_count_responses():
    groups = [group([0, 0, 0], lengths=[1, 8, 5], prompt_length=9), group([0], lengths=[2], prompt_length=1)]
    metrics = length_metrics(groups, DATA, "val_")
    assert [metrics[f"val_response_length/{name}"] for name in ("mean", "max", "min", "clip_ratio")] == [4, 8, 1, 0.25]
    assert [metrics[f"val_prompt_length/{name}"] for name in ("mean", "max", "min", "clip_ratio")] == [7, 9, 1, 0.75]


def test_nothing_in_gives_no_metrics():
    assert spread("x", []) == length_metrics([], DATA) == tally() == {}


def test_pass_at_k_equals_trying_every_choice():
    random = np.random.default_rng(0)
    for scores in [random.integers(2, size=7).tolist(), random.normal(size=6).tolist()]:
        for k in range(1, len(scores) + 1):
            assert pass_at(k, scores) == pytest.approx(np.mean(list(map(max, itertools.combinations(scores, k)))))


def test_pass_at_k_with_thousands_of_responses():
    assert pass_at(1024, [1.0] + [0.0] * 2047) == pytest.approx(0.5)


def test_one_validation_set():
    def graded(*accuracies):
        return group([{"overall": 0.1 + 0.9 * right, "accuracy": right} for right in accuracies])

    metrics = tally(3, digits=[graded(1, 0, 0), graded(0, 0, 0), graded(1, 1, 0)])
    assert {name: value for name, value in metrics.items() if name.startswith("val/")} == pytest.approx(
        {
            "val/reward_score": 0.4,
            "val/overall_reward": 0.4,
            "val/accuracy_reward": 1 / 3,
            "val/reward_score_stderr": 0.3 / 3**0.5,
            "val/accuracy_reward_stderr": 1 / 3 / 3**0.5,
            "val/responses": 9,
            "val/scored_responses": 9,
            "val/pass@1": 1 / 3,
            "val/pass@2": (2 / 3 + 0 + 1) / 3,
            "val/pass@3": 2 / 3,
        }
    )
    assert metrics["val_response_length/mean"] == 3


def test_several_sets_are_reported_apart_and_together():
    metrics = tally(easy=[group([1, 1])], hard=[group([0, 1], lengths=[8, 8]), group([0])])
    assert [metrics[f"val/{of}reward_score"] for of in ("", "easy/", "hard/")] == pytest.approx([0.5, 1, 1 / 4])
    assert metrics["val/hard/pass@2"] == 0.5  # the response that was lost counts as wrong
    assert metrics["val/hard/response_length/clip_ratio"] == pytest.approx(2 / 3)
    assert "val/easy/reward_score_stderr" not in metrics


def test_the_tally_keeps_no_prompt():
    result, seen = ValidationTally(DATA, 2, LowestScores()), group([1, 0])
    prompt = weakref.ref(seen.prompt)
    result.add("val", [seen])
    del seen
    gc.collect()
    assert prompt() is None and result.metrics()["val/reward_score"] == 0.5
