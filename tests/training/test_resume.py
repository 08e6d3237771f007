"""A resumed run is the unbroken run."""

import errno
import json
import os
import shutil
import signal

import pytest
import torch

from easyr1.checkpoint import tensors
from easyr1.checkpoint.run_folder import RunFolder
from easyr1.messages import UserError
from easyr1.methods.grpo import Grpo
from easyr1.training import loop
from easyr1.training.interrupts import Interrupted
from easyr1.training.rollout.runner import RolloutStream
from tests.support.runs import MIXED_ROWS, Project, assert_identical, wait_for
from tests.support.tiny_models import build

pytestmark = pytest.mark.slow

STATEFUL = [
    *("algorithm.adv_estimator=ema_grpo", "algorithm.online_filtering=true", "algorithm.filter_key=accuracy"),
    *("algorithm.disable_kl=false", "algorithm.kl_type=adaptive", "algorithm.kl_horizon=100", "algorithm.kl_coef=0.05"),
    *("worker.actor.optim.lr_scheduler_type=cosine", "worker.actor.optim.lr=3e-4", "worker.actor.global_batch_size=2"),
    *("worker.actor.model.freeze_vision_tower=true", "data.val_files=val.jsonl", "trainer.val_freq=2"),
    *("trainer.max_steps=4", "algorithm.use_kl_loss=false"),
]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model):
    folder = Project(tmp_path_factory.mktemp("resume"), tiny_model("qwen2_5_vl"), MIXED_ROWS)
    return folder, folder.train(*STATEFUL, "trainer.save_freq=1", name="unbroken")


@pytest.mark.parametrize("step", [1, 2, 3])
def test_bit_for_bit_from_any_step_in_a_moved_folder(unbroken, step, caplog):
    folder, expected = unbroken
    moved = shutil.copytree(expected.folder, folder.folder / f"from-{step}")  # its logs run past the checkpoint
    for later in range(step + 1, 5):
        shutil.rmtree(moved / f"global_step_{later}")
    assert_identical(folder.train(*STATEFUL, name=moved.name), expected)
    assert f"Resuming from step {step}" in caplog.text and "Restarting" not in caplog.text


def signal_in(monkeypatch, owner, method, when):
    original = getattr(owner, method)

    def interrupted(*arguments, **options):
        if when(*arguments):
            os.kill(os.getpid(), signal.SIGTERM)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, interrupted)


@pytest.mark.parametrize(
    ("moment", "saved"),
    [
        ((RolloutStream, "advance", lambda stream: stream.generator.step == 3), 2),
        ((Grpo, "prepare", lambda grpo, _batch: grpo.stages.workers.version == 2), 1),
        ((Grpo, "update", lambda grpo, *_: grpo.stages.workers.version == 4), 3),
        ((loop, "validate", lambda *arguments: arguments[-1] == 2), 2),
        ((loop, "validate", lambda *arguments: arguments[-1] == 4), 4),
    ],
    ids=["generation", "advantages", "update", "validation", "last validation"],
)
def test_sigterm_saves_the_last_finished_step(unbroken, monkeypatch, request, moment, saved):
    (folder, expected), name = unbroken, request.node.callspec.id
    with monkeypatch.context() as patch:
        signal_in(patch, *moment)
        with pytest.raises(Interrupted):
            folder.train(*STATEFUL, name=name)
    assert folder.run(name).steps in ([saved], [2, saved])  # step 2 was validated, and may be the best
    assert_identical(folder.train(*STATEFUL, name=name), expected)


def test_ctrl_c_prints_a_command_that_resumes_and_the_folder_is_locked_meanwhile(project):
    folder = project()
    process = folder.start("trainer.max_steps=100000", "trainer.find_last_checkpoint=false")
    wait_for((folder.folder / "run" / "experiment_log.jsonl").exists, process=process)
    with pytest.raises(UserError, match=r"[Aa]nother run"):
        folder.train()
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate()[0]
    assert process.returncode == 130 and "Traceback" not in output
    assert output.strip().endswith("trainer.find_last_checkpoint=false trainer.find_last_checkpoint=true")
    run = folder.run("run")
    assert run.steps == [run.log[-1]["step"]]
    wait_for(lambda: not folder.processes(), 10)


@pytest.mark.parametrize("setting", ["worker.actor.model.lora.rank=4", "worker.actor.optim.strategy=adamw_bf16"])
def test_raising_max_steps_extends_a_finished_run(project, setting):
    folder = project()
    folder.train(setting)
    assert_identical(
        folder.train(setting, "trainer.max_steps=4"), folder.train(setting, "trainer.max_steps=4", name="whole")
    )


def test_a_finished_run_is_left_as_it_is(project, caplog):
    folder = project()
    before = folder.train("data.val_files=val.jsonl").log
    assert folder.train("data.val_files=val.jsonl").log == before
    assert "All 2 steps are done" in caplog.text


def test_save_model_only_resumes_and_says_what_restarts(project, caplog):
    folder = project()
    assert not folder.train("trainer.save_model_only=true").gradients()
    assert [line["step"] for line in folder.train("trainer.max_steps=3").log] == [1, 2, 3]
    assert "Restarting: optimizer." in caplog.text


def test_a_damaged_newest_checkpoint_is_named_and_the_one_before_is_used(unbroken, caplog):
    folder, expected = unbroken
    copy = shutil.copytree(expected.folder, folder.folder / "damaged")
    with open(next((copy / "global_step_4" / "actor").glob("*.distcp")), "r+b") as file:
        file.seek(100_000)
        file.write(b"damage")
    assert_identical(folder.train(*STATEFUL, name="damaged"), expected)
    assert "global_step_4" in caplog.text and "Resuming from step 3" in caplog.text


def test_going_back_keeps_the_later_checkpoints(unbroken):
    folder, expected = unbroken
    copy = shutil.copytree(expected.folder, folder.folder / "back")
    assert_identical(
        folder.train(*STATEFUL, f"trainer.load_checkpoint_path={copy}/global_step_2", name="back"), expected
    )
    assert (copy / "global_step_3.replaced_1").is_dir()


def test_a_fresh_run_never_overwrites_another(project):
    folder = project()
    before = folder.train().log
    with pytest.raises(UserError, match="already holds a run, up to step 2"):
        folder.train("trainer.find_last_checkpoint=false")
    assert folder.run("run").log == before


def test_a_changed_model_or_dataset_is_noticed_by_content(project, tiny_model, tmp_path, caplog):
    folder = project()
    run = folder.train()
    copied = shutil.copytree(tiny_model("llama"), tmp_path / "copied")
    folder.train(f"worker.actor.model.model_path={copied}", "trainer.max_steps=3")
    other = build("llama", tmp_path / "other", {"initializer_range": 0.2})
    with pytest.raises(UserError, match=r"different model \(worker.actor.model.model_path\)"):
        folder.train(f"worker.actor.model.model_path={other}")
    table = folder.folder / "train.jsonl"
    table.write_text(table.read_text().replace("Row 3", "Row x"))
    with pytest.raises(UserError, match=r"different data \(data.train_files\)"):
        folder.train()
    folder.train(f"trainer.load_checkpoint_path={run.folder}/global_step_3", "trainer.max_steps=4")
    assert "Restarting: data position" in caplog.text


def test_the_best_is_saved_though_save_freq_skips_its_step(project):
    reward = "def score(items): return [{2: 9, 4: 8, 6: 5}.get(x['step'], 0) + i % 2 for i, x in enumerate(items)]"
    schedule = ["trainer.val_freq=2", "trainer.save_freq=3", "trainer.save_limit=1", "trainer.max_steps=10"]
    run = project(reward=reward).train("data.val_files=val.jsonl", *schedule)
    tracker = json.loads((run.folder / "checkpoint_tracker.json").read_text())
    assert (tracker["best_global_step"], tracker["best_val_reward_score"], tracker["last_global_step"]) == (2, 9.5, 10)
    assert run.steps == [2, 10]


def test_saving_by_the_clock(project):
    assert project().train("trainer.save_every_minutes=1e-6", "trainer.max_steps=3").steps == [1, 2, 3]


def test_a_save_that_cannot_fit_is_not_begun(project, monkeypatch):
    folder, settings = project(), ["trainer.save_freq=1", "trainer.save_limit=1", "trainer.max_steps=3"]
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "free_bytes", lambda run: 10**6 if run.steps() else 3 * 10**7)
        with pytest.raises(UserError, match="The checkpoint of step 2 needs"):
            folder.train(*settings)
    assert folder.run("run").steps == [1]
    assert_identical(folder.train(*settings), folder.train(*settings, name="whole"))


def test_a_disk_that_fills_during_the_second_save_keeps_the_first(project, monkeypatch):
    folder, settings = project(), ["trainer.save_freq=1", "trainer.save_limit=1", "trainer.max_steps=3"]
    write = tensors._HashingFile.write

    def failing(file, data):
        if folder.run("run").steps:
            file.failure = OSError(errno.ENOSPC, "No space left on device")
            raise file.failure
        return write(file, data)

    with monkeypatch.context() as patch:
        patch.setattr(tensors._HashingFile, "write", failing)
        with pytest.raises(UserError, match=r"Could not save step 2 .*No space left"):
            folder.train(*settings)
    assert folder.run("run").steps == [1]
    assert_identical(folder.train(*settings), folder.train(*settings, name="whole"))


def test_val_only_evaluates_a_checkpoint(unbroken):
    folder, expected = unbroken
    checkpoint = f"trainer.load_checkpoint_path={expected.folder}/global_step_2"
    run = folder.train(*STATEFUL, checkpoint, "trainer.val_only=true", name="evaluation")
    assert run.series("val/reward_score") == expected.series("val/reward_score")[1:2]


def test_continuing_from_an_easyr1_checkpoint(project, caplog):
    folder = project()
    weights = {
        k.removeprefix("model."): v for k, v in folder.train(name="ours").tensors().items() if k.startswith("model.")
    }
    actor = folder.folder / "run" / "global_step_7" / "actor"
    actor.mkdir(parents=True)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    torch.save(weights, actor / "model_world_size_1_rank_0.pt")
    run = folder.train("trainer.max_steps=9", "trainer.save_freq=1", "trainer.save_limit=1", "worker.actor.optim.lr=0")
    assert (run.steps, [line["step"] for line in run.log]) == ([7, 9], [8, 9])
    assert torch.equal(run.tensors()["model.model.norm.weight"], weights["model.norm.weight"])
    assert "Restarting: optimizer, data position" in caplog.text
