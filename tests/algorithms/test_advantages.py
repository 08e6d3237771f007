import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from easyr1.algorithms.advantages import GroupRewards, TurnFacts, make_estimator
from easyr1.config.schema import ESTIMATORS, AlgorithmConfig
from easyr1.messages import UserError

GROUP_RELATIVE = ["grpo", "dr_grpo", "grpo_passk", "rloo", "ema_grpo"]
WITHOUT_CRITIC = [name for name in ESTIMATORS if name not in ("gae", "webrl")]


def group(scores, kind=None, has_video=False, greedy=None, dtype=np.float64):
    """Response i has i + 1 tokens."""
    tokens = [np.array([0] * index + [score], dtype) for index, score in enumerate(scores)]
    turns = [[TurnFacts(len(each), valid=True)] for each in tokens]
    return GroupRewards(tokens, {"problem_type": kind} if kind else {}, has_video, greedy, turns=turns)


def estimator(name, **keys):
    return make_estimator(AlgorithmConfig(adv_estimator=name, **keys))


def per_response(advantages):
    assert all((tokens == tokens[0]).all() for tokens in advantages)
    return [tokens[0] for tokens in advantages]


def user_estimator(tmp_path, source):
    (tmp_path / "mine.py").write_text(source)
    return estimator(f"{tmp_path / 'mine.py'}:estimate")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grpo", [1.3056, 0.2611, -0.7833, -0.7833]),
        ("dr_grpo", [0.625, 0.125, -0.375, -0.375]),
        ("grpo_passk", [1.0445, 0, 0, 0]),
        ("rloo", [0.8333, 0.1667, -0.5, -0.5]),
        ("remax", [0.5, 0, -0.5, -0.5]),
    ],
)
def test_worked_values_whatever_the_neighbours(name, expected):
    _, advantages = estimator(name)([group([9, 3], greedy=1), group([1, 0.5, 0, 0], greedy=0.5)])
    assert_allclose(per_response(advantages), expected, atol=1e-4)


@pytest.mark.parametrize("name", WITHOUT_CRITIC)
def test_one_float32_per_token_for_groups_of_any_size(name):
    result = estimator(name)([group([1, 0, 0.5], greedy=0), group([1], greedy=0)])
    assert [[tokens.shape for tokens in entry] for entry in result] == [[(1,), (2,), (3,)], [(1,)]]
    assert all(tokens.dtype == np.float32 and np.isfinite(tokens).all() for entry in result for tokens in entry)
    assert estimator(name)([]) == []


@pytest.mark.parametrize("name", GROUP_RELATIVE)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ties_and_lone_responses_get_exactly_zero(name, dtype):
    random = np.random.default_rng(0)
    ties = [[value] * size for value in random.normal(size=20) * 100 for size in (1, 3, 7)] + [[0.1 + 0.2, 0.3], [0, 0]]
    result = estimator(name)([group(scores, dtype=dtype) for scores in ties])
    assert not any(tokens.any() for entry in result for tokens in entry)


def test_a_small_real_difference_is_not_a_tie():
    assert_allclose(per_response(estimator("dr_grpo")([group([1 + 2e-7, 1])])[0]), [1e-7, -1e-7], rtol=1e-4)


def test_a_kl_penalty_on_any_token_counts_toward_the_total():
    rewards = GroupRewards([np.array([-0.25, -0.25, 1.0]), np.array([1.0])], {})
    assert per_response(estimator("dr_grpo")([rewards])[0]) == [-0.25, 0.25]


def test_passk_gives_nothing_when_the_best_score_is_shared():
    assert per_response(estimator("grpo_passk")([group([1, 0, 1])])[0]) == [0, 0, 0]


def test_remax_gives_zero_for_the_greedy_score_or_without_one():
    result = estimator("remax")([group([0.1, 0.1], greedy=0.1, dtype=np.float32), group([1, 0], greedy=None)])
    assert [per_response(entry) for entry in result] == [[0, 0], [0, 0]]


def test_reinforce_plus_plus_discounts_and_whitens_over_the_batch():
    groups = [GroupRewards([np.array([0.0, 1.0])], {}), GroupRewards([np.array([0.0])], {})]
    (first,), (second,) = estimator("reinforce_plus_plus", gamma=0.9)(groups)
    assert_allclose([*first, *second], [0.4842, 0.6658, -1.1499], atol=1e-4)


@pytest.mark.parametrize(
    ("before", "scores", "after", "expected"),
    [
        (None, [[1.5, 0.6], [0.6, 0.6]], [0.825, 0.8325], [[1.1547, -1.1547], [0, 0]]),
        ([0.825, 0.8325], [[1.5, 0.5]], [0.82675, 0.836675], [[1.2776, -1.2776]]),
        ([0.6, 0.36], [[1.5, 0.6]], [0.6045, 0.36945], [[1, -1]]),
    ],
)
def test_ema_grpo_worked_values(before, scores, after, expected):
    ema = estimator("ema_grpo")
    ema.load_state_dict({"moments": {"math": before}} if before else {})
    result = ema([group(entry, "math") for entry in scores])
    assert_allclose([per_response(entry) for entry in result], expected, atol=1e-4)
    assert_allclose(ema.state_dict()["moments"]["math"], after, atol=1e-12)


def test_ema_grpo_keeps_kinds_of_task_apart():
    ema = estimator("ema_grpo")
    ema([group([0, 1], "OCR"), group([0, 2], "segmentation"), group([0, 4], "segmentation", has_video=True)])
    ema([group([3, 3])])
    moments = {"OCR": [0.5, 0.5], "segmentation/image": [1, 2], "segmentation/video": [2, 8], "": [3, 9]}
    assert ema.state_dict() == {"moments": moments}


@pytest.mark.parametrize("name", WITHOUT_CRITIC)
def test_resuming_through_json_is_bit_exact(name):
    random, unbroken, state = np.random.default_rng(1), estimator(name), {}
    for _ in range(6):
        groups = [group(random.random(4), str(random.integers(3)), greedy=0.5) for _ in range(3)]
        resumed = estimator(name)
        resumed.load_state_dict(json.loads(json.dumps(state)))
        for ours, theirs in zip(resumed(groups), unbroken(groups), strict=True):
            assert np.concatenate(ours).tobytes() == np.concatenate(theirs).tobytes()
        state = resumed.state_dict()
    assert state == unbroken.state_dict()


def test_a_user_gives_numbers_or_per_token_arrays(tmp_path):
    source = "def estimate(groups):\n    return [groups[0].rewards * 2, groups[1].token_rewards]"
    first, second = user_estimator(tmp_path, source)([group([1, 3]), group([5, 7])])
    assert [tokens.tolist() for tokens in first + second] == [[2], [6, 6], [5], [0, 7]]


def test_a_user_estimator_can_keep_state(tmp_path):
    source = """
class Counter:
    calls = 0
    def __call__(self, groups):
        self.calls += 1
        return [[self.calls]]
    def state_dict(self):
        return {"calls": self.calls}
    def load_state_dict(self, state):
        self.calls = state["calls"]
estimate = Counter()
"""
    mine = user_estimator(tmp_path, source)
    mine([group([1])])
    state = json.loads(json.dumps(mine.state_dict()))
    mine([group([1])])
    mine.load_state_dict(state)
    assert mine([group([1])])[0][0].tolist() == [2]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("None", "one entry per group"),
        ("[]", "expected 1, got 0"),
        ("[0.5]", "one advantage per response"),
        ("[[1]]", "expected 2, got 1"),
        ("[[1, float('nan')]]", "finite"),
        ("[[1, None]]", "finite"),
        ("[[1, 'high']]", "'high'"),
        ("[[1, [1, 2, 3]]]", "response of 2 tokens"),
    ],
)
def test_a_bad_result_names_the_key(tmp_path, result, message):
    with pytest.raises(UserError, match=rf"algorithm\.adv_estimator .*{message}"):
        user_estimator(tmp_path, f"def estimate(groups): return {result}")([group([1, 0])])
