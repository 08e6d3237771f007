import json
from pathlib import Path

import pytest
import yaml

from easyr1.config.load import parse_values

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "examples/agents"
NEEDS = {"world": pytest.mark.games, "wob": pytest.mark.browser, "webrl": pytest.mark.browser}


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(path, id=path.stem, marks=[mark for word, mark in NEEDS.items() if word in path.stem])
        for path in [*sorted(RECIPES.glob("*.yaml")), ROOT / "examples/webrl.yaml"]
    ],
)
def test_a_recipe_has_known_keys_and_its_agent_takes_its_kwargs(shipped, recipe, monkeypatch, tmp_path):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    config, faults = parse_values(yaml.safe_load(recipe.read_text()))
    assert not faults
    agent = config.worker.agent
    entry = shipped(agent.environment or agent.workflow)
    if agent.environment:
        entry(**agent.kwargs)


def test_the_tables_are_their_scripts_and_validation_is_held_out(shipped, tmp_path):
    shipped("scripts/make_agent_tables.py:main")(tmp_path)
    for task in ("frozen_lake", "miniwob"):
        tables = [(RECIPES / task / f"{name}.jsonl").read_text() for name in ("train", "val")]
        assert tables == [(tmp_path / task / f"{name}.jsonl").read_text() for name in ("train", "val")]
        train, val = ([json.loads(line) for line in table.splitlines()] for table in tables)
        assert val and not any(row in train for row in val)
