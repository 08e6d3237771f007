import numpy as np
import pytest
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from easyr1.messages import UserError


@pytest.fixture
def lake(shipped):
    def start(seed=0, row=None, **kwargs):
        environment = shipped("environments/frozen_lake.py:FrozenLake")(**kwargs)
        return environment, environment.reset(seed=seed, options=row or {})[0]

    return start


def seen(picture, cell=32):
    """The map as read from the middle of each cell, with P for the player."""
    tiles = {(255, 255, 255): "F", (0, 0, 0): "H", (50, 205, 50): "G", (255, 0, 0): "P"}
    middles = np.asarray(picture)[cell // 2 :: cell, cell // 2 :: cell]
    return "/".join("".join(tiles[tuple(colour)] for colour in row) for row in middles)


def test_the_picture_follows_a_walk_to_the_goal(lake):
    environment, picture = lake(row={"map": "SHF/FFG"})
    assert seen(picture) == "PHF/FFG"
    steps = [environment.step(word) for word in ("up", "down", "right", "right")]
    assert [seen(step[0]) for step in steps] == ["PHF/FFG", "FHF/PFG", "FHF/FPG", "FHF/FFP"]
    assert steps[2][1:] == (0.0, False, False, {"valid": True, "scores": {"success": 0.0}})
    assert steps[3][1:] == (1.0, True, False, {"valid": True, "scores": {"success": 1.0}})


def test_a_hole_ends_the_episode_without_reward(lake):
    assert lake(row={"map": ["SH", "FG"]})[0].step("right")[1:3] == (0.0, True)


def test_the_map_is_gymnasiums_and_the_rows_seed_wins(lake):
    def expected(seed):
        return "/".join(generate_random_map(5, 0.8, seed)).replace("S", "P")

    assert seen(lake(seed=7, row={"seed": None, "map": None}, size=5, cell_pixels=8)[1], 8) == expected(7)
    assert seen(lake(seed=7, row={"seed": 0}, size=5)[1]) == expected(0) != expected(7)


@pytest.mark.parametrize(
    ("reply", "kwargs", "after"),
    [
        (" Down.", {}, "FF/PG"),
        ("I go right, then down", {}, "FP/FG"),
        ("<think>right is bad</think>down", {}, "FF/PG"),
        ("Not right. <action>down</action>", {}, "FF/PG"),
        ("%xdq", {"actions": "ldru"}, "FF/PG"),
        ("a bright download", {}, None),
        ("<think>maybe down", {}, None),
        ("", {}, None),
    ],
)
def test_replies(lake, reply, kwargs, after):
    picture, _, _, _, info = lake(row={"map": "SF/FG"}, **kwargs)[0].step(reply)
    assert (seen(picture), info["valid"]) == (after or "PF/FG", after is not None)


def test_slips_are_as_likely_as_asked_and_repeat_with_the_seed(lake):
    def slips():
        return [lake(seed, {"map": "SG/FF"}, slip=0.25)[0].step("right")[1] == 0 for seed in range(300)]

    assert slips() == slips()
    assert np.mean(slips()) == pytest.approx(0.25, abs=0.08)


@pytest.mark.parametrize(
    "kwargs", [{"size": 1}, {"frozen_share": 0}, {"slip": True}, {"cell_pixels": 0}, {"actions": ["a", "A", "b", "c"]}]
)
def test_a_bad_kwarg_is_named(lake, kwargs):
    with pytest.raises(UserError, match=f"worker.agent.kwargs.{next(iter(kwargs))} is"):
        lake(**kwargs)


@pytest.mark.parametrize("cell", ["SF/G", "FF/FG", "SF/FF", "SX/FG", ""])
def test_a_bad_map_is_refused(lake, cell):
    with pytest.raises(UserError, match="The row's `map`"):
        lake(row={"map": cell})
