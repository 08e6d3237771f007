"""The small shipped rewards, against values worked by hand."""

import pytest

from easyr1.config.schema import RewardConfig
from easyr1.rewards import maths
from easyr1.rewards.pool import RewardPool


def case(response, truth, length=1):
    return {"response": response, "ground_truth": truth, "response_length": length}


@pytest.mark.parametrize(
    ("response", "right"),
    [("7", 1), (" 7.", 1), ("It is 7", 1), ("Seven.", 1), ("1", 0), ("77", 0), ("7.5", 0), ("7 or 1", 0), ("", 0)],
)
def test_digits(shipped, response, right):
    for truth in ("7", 7):
        assert shipped("digits")(case(response, truth)) == {"overall": right, "accuracy": right}


@pytest.mark.parametrize(
    ("response", "truth", "right"),
    [
        (' "The  Red car."\n', "red car", 1),
        ("<think>blue</think><answer>Red</answer>", "red", 1),
        ("A.", "a", 1),
        ("grey", ["gray", "grey"], 1),
        ("not red", "red", 0),
        ("7", "007", 0),
        ("5", ".5", 0),
        ("5", "-5", 0),
        ("", "?", 0),
    ],
)
def test_exact_match(shipped, response, truth, right):
    assert shipped("exact_match")(case(response, truth)) == {"overall": right, "accuracy": right}


@pytest.mark.parametrize(
    ("response", "truth", "formatted", "right"),
    [
        (r"<think>a</think> so \boxed{\frac{1}{2}}.", "0.5", 1, 1),
        (r" < think >a< / think >\boxed{2\sqrt{3}}", r"$\sqrt{12}$", 1, 1),
        (r"\boxed{1,000}", 1000, 0, 1),
        (r"\boxed{5\$}", r"Hence \boxed{5}.", 0, 1),
        (r"\boxed{\{1, 2\}}", r"\{2,1\}", 0, 1),
        (r"<think>\boxed{3}</think>\boxed{4}", "3", 1, 0),
        (r"<think>a</think>\boxed{2, 3}", "3", 1, 0),
        (r"<think>a</think>\boxed{3", "3", 0, 0),
        (r"<think>a</think>3", "3", 0, 0),
        (r"\boxed{}", "", 0, 0),
    ],
)
def test_math(shipped, response, truth, formatted, right):
    expected = {"overall": 0.9 * right + 0.1 * formatted, "format": formatted, "accuracy": right}
    assert shipped("math")([case(response, truth)]) == [pytest.approx(expected)]


def test_math_in_a_pool_keeps_its_alarm_and_never_scores_a_timeout(repository, said):
    spec = f"{repository}/reward_functions/math.py:compute_score"
    config = RewardConfig(reward_function=spec, reward_function_kwargs={"format_weight": 0.5})
    with RewardPool(config) as pool:
        [[right]] = pool.submit([[case(r"\boxed{0.5}", "1/2")]], ["row"]).result()
        endless = pool.submit([[case(r"\boxed{9^{9^{9^{9}}}}", "3")]], ["row"]).result()
    assert (right["overall"], endless) == (0.5, [[None]])
    assert "TimeoutException" in said[0]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("<think>a</think>\n<answer>\n3\n</answer>", 1.0),
        ("<think>a</think><answer>4</answer>", 0.5),
        ("<answer>3.0</answer>", 0.5),
        ("3", 0.5),
        ("<think>3</think><answer>4</answer> done", 0.0),
    ],
)
def test_r1v(shipped, response, expected):
    for truth in (3, "<answer> 3 </answer>"):
        assert shipped("r1v")(case(response, truth))["overall"] == expected


@pytest.mark.parametrize(
    ("response", "length", "accuracy", "overlong"),
    [
        ("Answer: 3\nNo.\n**Answer:** $1{,}000$.", 80, 1, 0),
        (r"answer: \boxed{1000}", 85, 1, -0.25),
        ("Answer: 999", 100, -1, -1),
        ("1000", 120, -1, -1),
        ("Answer: 1000\n" + "and on " * 50, 10, -1, 0),
    ],
)
def test_dapo(shipped, response, length, accuracy, overlong):
    [scores] = shipped("dapo")([case(response, "1000", length)], 100, 20, overlong_penalty_factor=0.5)
    assert scores == {
        "overall": accuracy + overlong / 2,
        "accuracy": accuracy,
        "overlong": overlong,
        "accuracy_normalized": (accuracy + 1) / 2,
    }


def test_dapo_without_a_buffer(shipped):
    assert shipped("dapo")([case("Answer: 1", "1", 100)], 100, 0)[0]["overall"] == 1


def test_equal_answers_are_judged_once(shipped, monkeypatch):
    score, judged, verify = shipped("math"), [], maths.verify
    maths.is_equivalent.cache_clear()
    monkeypatch.setattr(maths, "verify", lambda *pair, **more: judged.append(pair) or verify(*pair, **more))
    cases = [("0.5", r"\frac{1}{2}"), ("3", r"\frac{1}{2}"), ("0.5", r"\frac{1}{2}"), ("0.5", "3")]
    inputs = [{"response": rf"{i} \boxed{{{given}}}", "ground_truth": truth} for i, (given, truth) in enumerate(cases)]
    assert [one["accuracy"] for one in score(inputs)] == [1, 0, 1, 0]
    assert len(judged) == 3
