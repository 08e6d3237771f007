import json
import re
import subprocess
import sys

import pytest

from tests.support.runs import ROOT

EDITED = """
REWARD_TYPE = "sequential"

def score(item, bonus=0.0, api_key=""):
    right = item["response"].strip().lower().startswith(item["ground_truth"])
    return {"overall": right + bonus if item["response"] != "boom" else float("nan"), "short": 1}
"""
GROUPS = [
    (1, "train", [("cat", 1), ("Cat\x1b[2J\n<b>", 0), ("dog", 0)]),
    (2, "train", [("dog", 0), ("CAT", 0), ("boom", 0)]),
    (2, "val/pets", [("cat", 1), ("bird", 0)]),
]


@pytest.fixture
def run(tmp_path):
    """In the documented format. The run's reward wanted the exact text, and has been edited since."""
    (tmp_path / "rollouts").mkdir()
    for step, split, responses in GROUPS:
        common = {"version": 1, "step": step, "split": split, "group": 0, "task_id": f"{split}/0", "advantage": None}
        records = [
            common | {"scores": {"overall": score}, "input": {"response": text, "ground_truth": "cat"}}
            for text, score in responses
        ]
        file = tmp_path / "rollouts" / f"step_{step}.{split.replace('/', '_')}.jsonl"
        file.write_text("".join(json.dumps(record) + "\n" for record in records))
    (tmp_path / "reward.py").write_text(EDITED)
    record_reward(tmp_path)
    return tmp_path


def record_reward(run, **kwargs):
    reward = {"reward_function": f"{run}/reward.py:score", "reward_function_kwargs": kwargs}
    (run / "experiment_config.json").write_text(json.dumps({"worker": {"reward": reward}}))


def test_an_edited_reward_without_torch(run):
    program = "import sys; from easyr1.cli.main import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    out = subprocess.run([sys.executable, "-c", program, "score", run], capture_output=True, text=True, cwd=ROOT).stdout
    assert out.endswith("0 False\n") and "8 responses in 3 groups" in out
    assert re.search(r"overall +0.2857 +0.5714 +2\n +short +- +1.0000 +7\n", out)  # 2 and 4 of the 7 that score
    assert "changed for 2 of 8" in out and "1 could not be scored" in out and "1 before, 0 after" in out
    assert r"Cat\x1b[2J\n<b>" in out and "\x1b" not in out


def test_overrides_a_split_and_the_largest_change(easyr1, run):
    bonus = "worker.reward.reward_function_kwargs.bonus=0.5"
    out = easyr1("score", run / "rollouts", "--split", "val", bonus).out
    assert re.search(r"overall +0.5000 +1.0000 +2\n", out)
    out = easyr1("score", run / "rollouts/step_2.train.jsonl", bonus, "--examples", "1").out
    assert re.findall("response  (.*)", out) == ["CAT"]


def test_recorded_text_is_not_interpolated_again(easyr1, run):
    record_reward(run, api_key="${price}")
    (run / "reward.py").write_text("def score(items, api_key): return [api_key == '${price}'] * len(items)")
    assert re.search(r"overall +0.2500 +1.0000", easyr1("score", run).out)


def test_mistakes(easyr1, run):
    assert "trainer.dump_rollouts" in easyr1("score", run / "nowhere").err
    assert "['train', 'val/pets']" in easyr1("score", run, "--split", "test").err
    record_reward(run, api_key="(hidden)")
    result = easyr1("score", run, "data.seed=2", "worker.reward.timout=1", "worker.reward.reward_function=gone.py")
    assert result.code == 1
    for part in ("data.seed=2: only", "Did you mean worker.reward.timeout", "gone.py does not", "api_key: the run"):
        assert part in result.err
    (run / "experiment_config.json").unlink()
    assert "Set it to file.py:fn" in easyr1("score", run).err
