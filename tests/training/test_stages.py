"""A config with stages: how it is read, and whole runs through the real command."""

import json
import shutil
import signal

import pytest
import torch
import yaml
from safetensors.torch import load_file

import easyr1
from easyr1.cli.main import main
from easyr1.config.stages import build_stages
from easyr1.messages import UserError
from tests.support.runs import Project, RunFiles, assert_identical, wait_for
from tests.support.tiny_models import build

SFT = {"name": "sft", "algorithm": {"method": "sft"}, "data.response_key": "answer"}
GRPO = {"name": "grpo", "algorithm": {"method": "grpo", "disable_kl": False, "use_kl_loss": True}}
GRPO["algorithm.kl_penalty"] = "low_var_kl"


def staged(folder, *stages, **shared):
    folder.config.write_text(
        yaml.safe_dump(yaml.safe_load(folder.config.read_text()) | shared | {"stages": list(stages)})
    )
    return folder


def test_a_stage_overrides_the_file_and_the_command_line_overrides_both(project, caplog):
    own = {"trainer.max_steps": 7, "data": {"rollout_batch_size": 8, "train_files": {"b": "val.jsonl"}}}
    folder = staged(project(), SFT | own, GRPO)
    folder.config.write_text(
        folder.config.read_text().replace("train_files: train.jsonl", "train_files: {a: train.jsonl}")
    )
    follows = "worker.actor.global_batch_size=${data.rollout_batch_size}"
    first, second = (stage.config for stage in build_stages(folder.config, [follows]))
    assert (first.trainer.max_steps, first.worker.actor.global_batch_size, [*first.data.train_files]) == (7, 8, ["b"])
    assert (second.trainer.max_steps, second.worker.actor.global_batch_size, [*second.data.train_files]) == (
        2,
        4,
        ["a"],
    )
    assert (first.run_folder, second.run_folder) == (
        "checkpoints/easy_r1/demo/1_sft",
        "checkpoints/easy_r1/demo/2_grpo",
    )
    assert not caplog.text  # the reward and worker.rollout.n are of use to the second stage
    stages = build_stages(folder.config, ["stages.grpo.trainer.max_steps=5", "trainer.max_steps=3"])
    assert [stage.config.trainer.max_steps for stage in stages] == [3, 5]


@pytest.mark.parametrize(
    ("second", "override", "message"),
    [
        ({"data.sede": 1}, "data.seed=1", "In stage rl: data.sede: unknown key"),
        ({"name": "sft"}, "data.seed=1", "'sft' cannot name a stage"),
        ({"worker.actor.model.model_path": "a/b"}, "data.seed=1", "starts from the one before it"),
        ({"trainer.experiment_name": "x"}, "data.seed=1", "belongs to the whole run"),
        ({}, "stages.ppo.data.seed=1", "no such stage. The config has sft, rl"),
        ({"data.prompt_key": "question"}, "data.seed=1", "(?s)In stage rl: .*no column 'question'"),
    ],
)
def test_a_mistake_in_any_stage_is_found_before_the_first_trains(project, second, override, message):
    folder = staged(project(), SFT, second)
    with pytest.raises(UserError, match=message):
        folder.train(override)
    assert not (folder.folder / "run").exists()


def test_check_checks_every_stage(project, capsys):
    folder = staged(project(), SFT, GRPO | {"data.answer_key": "solution"})
    assert main(["check", f"config={folder.config}"]) == 1
    shown = capsys.readouterr()
    assert "== Stage 1 of 2: sft ==" in shown.out and "under Data of stage grpo." in shown.err


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr("easyr1.training.stages.call_in_child", lambda function, *arguments: function(*arguments))


@pytest.mark.parametrize("is_lost", [False, True], ids=["here", "only remote"])
def test_a_stage_that_a_later_one_builds_on_trains_no_further(project, tmp_path, in_this_process, is_lost):
    folder, remote = staged(project(), SFT, GRPO), f"trainer.remote_checkpoint_path={tmp_path / 'remote'}"
    run = folder.train(remote).folder
    if is_lost:
        shutil.rmtree(run)
    with pytest.raises(UserError, match=r"Stage sft would train on.*stages.grpo.trainer.max_steps"):
        folder.train(remote, "trainer.max_steps=3")
    folder.train(remote, "stages.grpo.trainer.max_steps=3")
    assert (RunFiles(run / "1_sft").steps, RunFiles(run / "2_grpo").steps) == ([2], [2, 3])


def test_a_stage_that_is_redone_hands_over_its_new_weights(project, in_this_process):
    folder = staged(project(), SFT, GRPO)
    run = folder.train("trainer.save_freq=1").folder
    shutil.rmtree(run / "2_grpo")
    redo = [
        f"stages.sft.trainer.load_checkpoint_path={run}/1_sft/global_step_1",
        "stages.sft.worker.actor.optim.lr=0.1",
    ]
    folder.train(*redo)
    handed_over, trained = (
        load_file(run / "1_sft/unrounded_step_2/model.safetensors"),
        RunFiles(run / "1_sft").tensors(),
    )
    assert all(torch.equal(weight, trained[f"model.{name}"]) for name, weight in handed_over.items())


def test_a_moved_run_with_adapters_is_evaluated_and_takes_no_run_without_stages(project, in_this_process, capsys):
    folder = project()
    plain, settings = folder.config.read_text(), ["data.val_files=val.jsonl", "worker.actor.model.lora.rank=4"]
    run = (
        staged(folder, SFT, GRPO).train(*settings, "trainer.dump_rollouts=true").folder.rename(folder.folder / "moved")
    )
    [result] = easyr1.evaluate(folder.config, [str(run)], settings, output=folder.folder / "evaluation")["results"]
    assert result["overall"] == pytest.approx(RunFiles(run / "2_grpo").series("val/reward_score")[-1])
    assert main(["score", str(run)]) == 1 and f"{run}/2_grpo" in capsys.readouterr().err
    folder.config.write_text(plain)
    with pytest.raises(UserError, match=r"holds a run with stages \(1_sft, 2_grpo\)"):
        folder.train(name="moved")


@pytest.mark.slow
def test_the_next_stage_starts_from_unrounded_weights_and_a_killed_run_resumes_in_its_stage(tmp_path):
    folder = Project(tmp_path / "project", build("llama", tmp_path / "model", dtype=torch.bfloat16))
    in_bf16 = {"worker.rollout.dtype": "bf16"}  # a model that generates in fp32 is exported in fp32
    staged(folder, SFT | {"trainer.max_steps": 30}, GRPO | in_bf16 | {"trainer.max_steps": 30})
    whole = folder.train("trainer.save_freq=3", name="whole").folder
    sft, grpo = RunFiles(whole / "1_sft"), RunFiles(whole / "2_grpo")
    handed_over = load_file(sft.folder / "unrounded_step_30/model.safetensors")
    assert all(torch.equal(weight, sft.tensors()[f"model.{name}"]) for name, weight in handed_over.items())
    assert abs(grpo.series("actor/kl_loss")[0]) < 1e-9 < grpo.series("actor/kl_loss")[-1]
    model = grpo.folder / "global_step_30/actor/huggingface"
    assert {weight.dtype for weight in load_file(model / "model.safetensors").values()} == {torch.bfloat16}
    assert json.loads((model / "config.json").read_text())["dtype"] == "bfloat16"
    assert all(f'"name":"{name}"' in (whole / "report.html").read_text() for name in ("1_sft", "2_grpo"))

    for stage, number in (("1_sft", signal.SIGTERM), ("2_grpo", signal.SIGKILL)):
        process = folder.start("trainer.save_freq=3")
        wait_for((folder.folder / "run" / stage / "global_step_3").exists, process=process)
        process.send_signal(number)
        output = process.communicate()[0]
        assert process.returncode in (128 + signal.SIGTERM, -signal.SIGKILL), output
        assert ("To resume, run:" in output) == (number == signal.SIGTERM)
    wait_for(lambda: not folder.processes())
    output = folder.command("trainer.save_freq=3").output
    assert "It is done." in output and "Resuming from step" in output
    assert_identical(RunFiles(folder.folder / "run/2_grpo"), grpo)
