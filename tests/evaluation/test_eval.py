"""`easyr1 eval` on real runs, against their own validations."""

import csv
import json
import shutil

import pytest

import easyr1
from easyr1.cli.main import main
from easyr1.evaluation.generating import EvaluationProgress
from easyr1.learner.learner import Learner
from easyr1.messages import UserError
from easyr1.tracking.rollout_dump import read_rollouts
from tests.methods.test_sft import rewrite
from tests.support.agents import WORKFLOW, agent_settings
from tests.support.runs import MIXED_ROWS

SETTINGS = ["data.val_files=val.jsonl", "data.val_batch_size=2", "data.max_prompt_length=2000", "data.max_pixels=5000"]
KINDS = ["=1+1|<b>\x1b[31m", "plain"]


def responses(folder, step=None):
    groups = (group for group in read_rollouts(folder) if group.split.startswith("val") and step in (None, group.step))
    return [(group.task_id, [each["response"] for each in group.inputs], group.scores) for group in groups]


@pytest.mark.parametrize("lora", [[], ["worker.actor.model.lora.rank=4"]], ids=["full", "lora"])
def test_every_kind_of_model_gives_the_responses_of_trainings_validation(project, lora, monkeypatch, capsys):
    folder = project("qwen2_5_vl", rows=MIXED_ROWS)
    rewrite(folder.folder / "val.jsonl", lambda number, row: row | {"info": {"kind": KINDS[number % 2]}})
    run = folder.train(*SETTINGS, *lora, "trainer={dump_rollouts: true, val_freq: 1, save_freq: 1}")
    best = json.loads((run.folder / "checkpoint_tracker.json").read_text())["best_global_step"]
    steps = {folder.model: 0, run.folder / "global_step_1": 1, run.folder / "global_step_2/actor/huggingface": 2}
    steps[run.folder] = best
    if lora:
        assert main(["merge", "--local_dir", str(run.folder / "global_step_2"), "--lora", "adapter"]) == 0
        steps[run.folder / "global_step_2/actor/adapter"] = 2

    monkeypatch.delattr(Learner, "__init__")  # no learner may load
    output, file = folder.folder / "evaluation", folder.folder / "out.json"
    models = [word for path in steps for word in ("--model", str(path))]
    arguments = [
        f"config={folder.config}",
        *SETTINGS,
        *models,
        "--by",
        "info.kind",
        "--json",
        str(file),
        "-o",
        str(output),
    ]
    capsys.readouterr()
    assert main(["eval", *arguments]) == 0
    results = json.loads(file.read_text())
    for model, row, step in zip(results["models"], results["results"], steps.values(), strict=False):
        assert responses(output / model["responses"]) == responses(run.folder, step)
        logged = [run.log[step][f"val/{name}"] for name in ("accuracy_reward", "reward_score", "pass@2", "pass@4")]
        assert [row[name] for name in ("mean", "overall", "pass@2", "pass@4")] == pytest.approx(logged)
    assert results["models"][3]["path"] == str(run.folder / f"global_step_{best}")
    assert {(row["value"], row["prompts"]) for row in results["results"]} == {(None, 5), (KINDS[0], 3), ("plain", 2)}
    assert {row.get("verdict") for row in results["results"]} == {None, "noise"}  # five prompts can show nothing

    assert "=1+1|<b>\\x1b[31m" in capsys.readouterr().out
    assert "=1+1\\|\\<b\\>" in (output / "results.md").read_text()
    assert f"'{KINDS[0]}" in [line["value"] for line in csv.DictReader((output / "results.csv").open())]
    assert main(["score", str(output / results["models"][0]["responses"])]) == 0
    assert not list(output.rglob("*.safetensors"))


def test_it_resumes_where_it_was_stopped_and_generates_nothing_twice(project, monkeypatch, caplog):
    folder = project()
    whole = easyr1.evaluate(folder.config, overrides=SETTINGS, output=folder.folder / "whole")
    save, saves = EvaluationProgress.save, []

    def dies_in_the_second_batch(progress):
        saves.append(progress.state["sets"]["val"]["rows"])
        if saves == [2, 4]:
            raise UserError("Stopped.")
        save(progress)

    monkeypatch.setattr(EvaluationProgress, "save", dies_in_the_second_batch)
    with pytest.raises(UserError, match="Stopped"):
        easyr1.evaluate(folder.config, overrides=SETTINGS, output=folder.folder / "cut")
    for _ in range(2):
        resumed = easyr1.evaluate(folder.config, overrides=SETTINGS, output=folder.folder / "cut")
        assert resumed["results"] == whole["results"] and saves == [2, 4, 4, 5, 5]
    own = resumed["models"][0]["responses"]
    assert responses(folder.folder / "cut" / own) == responses(folder.folder / "whole" / own)
    (folder.folder / "reward.py").write_text("def score(items): return [1] * len(items)")
    edited = easyr1.evaluate(folder.config, overrides=SETTINGS, output=folder.folder / "cut")
    assert edited["results"][0]["mean"] == 1 and (folder.folder / "cut" / own).exists()


def test_failures_are_counted_and_never_raise_a_mean(project):
    folder = project(reward="def score(items): return [None if i['ground_truth'] == '0' else 1 for i in items]")
    [row] = easyr1.evaluate(folder.config, overrides=SETTINGS, output=folder.folder / "out")["results"]
    assert (row["mean"], row["majority"], row["unscored"], row["responses"]) == (0.8, 0.8, 4, 20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": "./gone"}, "--model ./gone: there is no such folder"),
        ({"models": "media"}, "holds no model, adapter or checkpoint"),
        ({"by": "kind"}, "--by kind: no validation row has that column. They have prompt, answer"),
        ({"overrides": []}, "data.val_files: is empty, but an evaluation needs"),
    ],
)
def test_mistakes(project, monkeypatch, options, message):
    folder = project()
    monkeypatch.chdir(folder.folder)
    with pytest.raises(UserError, match=message):
        easyr1.evaluate(folder.config, **{"overrides": SETTINGS} | options)


@pytest.mark.slow
@pytest.mark.extra
@pytest.mark.usefixtures("shared_ray")
def test_an_agent_on_two_workers_without_the_training_data(project):
    folder = project()
    settings = [*SETTINGS, *agent_settings(folder, WORKFLOW)]
    run = folder.train(*settings, "trainer.max_steps=1")
    (folder.folder / "train.jsonl").unlink()
    moved = shutil.copytree(run.folder, folder.folder / "moved")
    results = easyr1.evaluate(folder.config, moved, [*settings, "trainer.n_gpus_per_node=2"], output=moved / "out")
    assert results["results"][0]["overall"] == pytest.approx(run.series("val/reward_score")[-1])


def test_an_adapters_base_that_has_moved_is_taken_from_the_config(project, tmp_path):
    folder = project()
    base = shutil.copytree(folder.model, tmp_path / "base")
    run = folder.train(*SETTINGS, "worker.actor.model.lora.rank=4", f"worker.actor.model.model_path={base}")
    shutil.rmtree(base)
    options = {"models": [str(run.folder / "global_step_2")], "output": tmp_path / "evaluation"}
    with pytest.raises(UserError, match=r"cannot be found\. Set worker\.actor\.model\.model_path"):
        easyr1.evaluate(folder.config, overrides=[*SETTINGS, "worker.actor.model.model_path=a/b"], **options)
    [result] = easyr1.evaluate(folder.config, overrides=SETTINGS, **options)["results"]
    assert result["overall"] == pytest.approx(run.series("val/reward_score")[-1])
