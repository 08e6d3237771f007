import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from easyr1.messages import UserError

# TextWorld itself hides that warning.
pytestmark = [pytest.mark.games, pytest.mark.filterwarnings("ignore:Game .* is not fully supported")]


@pytest.fixture(scope="module")
def folder(shipped, tmp_path_factory):
    folder = tmp_path_factory.mktemp("textworld")
    shipped("scripts/make_textworld.py:main")(["--out", str(folder), "--train", "1", "--val", "0"])
    return folder


@pytest.fixture(scope="module")
def row(folder):
    return json.loads((folder / "train.jsonl").read_text())


@pytest.fixture(scope="module")
def walkthrough(folder, row):
    import textworld

    return textworld.Game.load(str((folder / "games" / row["game"]).with_suffix(".json"))).metadata["walkthrough"]


@pytest.fixture
def start(shipped, folder, row):
    text_world = shipped("environments/text_world.py:TextWorld")

    def start(row=row, **kwargs):
        environment = text_world(games_dir=str(folder / "games"), **kwargs)
        return environment, environment.reset(seed=0, options=row)[0]

    return start


def test_the_generators_walkthrough_wins_in_several_threads(start, walkthrough):
    def play(wording):
        environment, opening = start()
        steps = [environment.step(wording.format(command)) for command in walkthrough]
        environment.close()
        return opening, steps

    with ThreadPoolExecutor(3) as threads:
        (opening, steps), *others = threads.map(play, ["{}", "I will {}.\n", "<think>look</think><action>{}</action>"])
    assert others == [(opening, steps)] * 2
    assert opening.startswith("Goal: ") and walkthrough[0] in opening.splitlines()[-1]
    assert [step[1:3] for step in steps] == [(0.0, False), (1.0, True)]
    assert [step[4] for step in steps] == [{"valid": True, "scores": {"success": won}} for won in (0.0, 1.0)]
    assert not any(">" in step[0] for step in steps)


def test_other_replies_never_reach_the_interpreter(start, walkthrough, tmp_path, monkeypatch):
    environment, opening = start(show_commands=False)
    assert "Commands:" not in opening
    monkeypatch.chdir(tmp_path)
    environment.step(walkthrough[0])
    for reply in ("save", "restart", "quit", "", "\\\0é" * 200):
        assert environment.step(reply)[1:] == (0.0, False, False, {"valid": False, "scores": {"success": 0.0}})
    assert environment.step(walkthrough[1])[1] == 1.0
    assert not list(tmp_path.iterdir())


def test_the_first_and_longest_command_is_taken(shipped):
    command_in = shipped("environments/text_world.py:command_in")
    commands = ["look", "take key", "take key from box", "go east"]
    assert command_in("Take the key from the box, then go east", commands) == "take key from box"
    assert command_in("take keycard while looking", commands) is None


@pytest.mark.parametrize(("row_given", "message"), [({}, "no `game` column"), ({"game": "lost.z8"}, "lost.z8.*Make")])
def test_a_missing_game_is_explained(start, row_given, message):
    with pytest.raises(UserError, match=message):
        start(row_given)
