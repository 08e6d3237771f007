import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from easyr1.messages import UserError

pytestmark = pytest.mark.games

HEAT = "pick_heat_then_place_in_recep"


def write_game(data, split, task, wanted="Apple", solvable=True):
    """A game in the layout that `alfworld-download` leaves, with the package's own rules and grammar."""
    from alfworld.info import ALFRED_PDDL_PATH, ALFRED_TWL2_PATH

    game = {
        "pddl_domain": Path(ALFRED_PDDL_PATH).read_text(),
        "grammar": Path(ALFRED_TWL2_PATH)
        .read_text()
        .replace("UNKNOWN GOAL", f"put a hot {wanted.lower()} in countertop"),
        "pddl_problem": Path(__file__).with_name("kitchen.pddl").read_text().replace("WANTED", wanted),
        "solvable": solvable,
    }
    path = data / "json_2.1.1" / split / f"{task}-{wanted}-None-CounterTop-1" / "trial_1" / "game.tw-pddl"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(game))


@pytest.fixture(scope="module")
def data(shipped, tmp_path_factory):
    data = tmp_path_factory.mktemp("alfworld")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ALFWORLD_DATA", str(data))
        patch.setattr(sys, "argv", sys.argv)  # the planner overwrites it
        for split in ("train", "valid_seen", "valid_unseen"):
            write_game(data, split, HEAT)
            write_game(data, split, HEAT, "Egg")
        write_game(data, "train", "pick_and_place_simple")
        write_game(data, "train", "pick_and_place_simple", "AppleSliced")
        write_game(data, "train", "pick_and_place_with_movable_recep")
        write_game(data, "train", "look_at_obj_in_light", solvable=False)
        shipped("scripts/make_alfworld_tables.py:main")(["--out", str(data), "--val", "1"])
        yield data


@pytest.fixture
def rows(data):
    return [json.loads(line) for line in (data / "train.jsonl").read_text().splitlines()]


@pytest.fixture
def start(shipped, data):
    alf_world = shipped("environments/alf_world.py:AlfWorld")

    def start(row):
        environment = alf_world()
        return environment, environment.reset(seed=0, options=row)[0]

    return start


def heat_the_apple(environment):
    commands = ["go to fridge 1", "open fridge 1", "take apple 1 from fridge 1", "go to microwave 1"]
    commands += ["heat apple 1 with microwave 1", "go to countertop 1", "move apple 1 to countertop 1"]
    return [environment.step(f"<think>Next.</think><action> {command.title()} </action>") for command in commands]


def test_the_tables_hold_the_playable_games_and_each_type_has_a_skill(shipped, data, rows):
    assert [row["task_type"] for row in rows] == ["pick_and_place", HEAT, HEAT]
    assert len((data / "valid_seen.jsonl").read_text().splitlines()) == 1
    skills = Path(__file__).parents[2] / "examples/agents/alfworld/skills"
    mapping = json.loads((skills / "skill_mapping.json").read_text())
    for task_type in shipped("scripts/make_alfworld_tables.py:main").__globals__["TASK_TYPES"]:
        assert (skills / mapping["skill_files"][mapping["task_to_skill"][task_type]]).read_text()


def test_concurrent_games_stay_apart_and_a_reused_engine_starts_afresh(start, rows):
    with ThreadPoolExecutor(2) as threads:
        (apple, opening), (egg, _) = threads.map(start, rows[1:])
        won, lost = threads.map(heat_the_apple, (apple, egg))
    assert opening.startswith("Task: put a hot apple in countertop.\nSteps taken: 0\nObservation: You are in the")
    assert "go to fridge 1" in opening and "help" not in opening
    assert won[2][0].startswith("Task: put a hot apple in countertop.\nSteps taken: 3\nObservation: You pick up")
    assert [step[1:3] for step in won] == [(0.0, False)] * 6 + [(10.0, True)]
    assert won[-1][4] == {"valid": True, "scores": {"success": 1.0, f"{HEAT}_success": 1.0}}
    assert [step[1:3] for step in lost] == [(0.0, False)] * 7

    engine = egg.game
    apple.close()
    egg.close()
    again, reopening = start(rows[1])
    assert again.game is engine
    assert (reopening, heat_the_apple(again)) == (opening, won)
    again.close()


def test_validity_is_about_form_and_every_reply_is_played(start, rows):
    environment, _ = start(rows[1])
    for reply, valid, seen in [
        ("<think>x</think><action>fly</action>", True, "Nothing happens."),
        ("<action>go to fridge 1</action><action>look</action>", False, "The fridge 1 is closed."),
        ("<think>打开</think><action>open fridge 1</action>", False, "You open the fridge 1."),
        ("Hmm." + " " * 30 + "Close fridge 1", False, "You close the fridge 1."),
    ]:
        observation, _, _, _, info = environment.step(reply)
        assert info["valid"] == valid and seen in observation
    environment.close()


def test_missing_games_are_explained(shipped, start, tmp_path, capsys):
    with pytest.raises(UserError, match="no `game` column"):
        start({})
    with pytest.raises(UserError, match=r"lost\.tw-pddl does not exist.*ALFWORLD_DATA"):
        start({"game": "lost.tw-pddl"})
    with pytest.raises(SystemExit):
        shipped("scripts/make_alfworld_tables.py:main")(["--data", str(tmp_path), "--out", str(tmp_path)])
    assert "has no games. Run `alfworld-download`" in capsys.readouterr().err
