"""A resumed run is the run that its record describes."""

import json
import os
import shutil
import signal

import pytest
import torch

from easyr1.checkpoint.manifest import read_manifest
from easyr1.cli.main import main
from easyr1.messages import UserError
from easyr1.methods.grpo import Grpo
from easyr1.methods.webrl.method import WebRl
from easyr1.training import loop
from easyr1.training.interrupts import Interrupted
from tests.checkpoint.support import contents
from tests.support.runs import REWARD, Project, as_version_1, assert_identical, remove_exports

VALIDATED = ["data.val_files=val.jsonl", "trainer.val_before_train=false", "trainer.val_freq=1", "trainer.save_freq=1"]
BY_STEP = "def score(items): return [{}.get(x['step'], 0) + i % 2 for i, x in enumerate(items)]"


def read(run, name):
    return json.loads((run.folder / name).read_text())


def stop_in(patch, owner, method, when=lambda *_: True, number=signal.SIGTERM):
    original = getattr(owner, method)

    def stopping(*arguments):
        if when(*arguments):
            os.kill(os.getpid(), number)
        return original(*arguments)

    patch.setattr(owner, method, stopping)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    folder = Project(tmp_path_factory.mktemp("finished"), tiny_model("llama"))
    (folder.folder / "p.jinja").write_text("{{ content }}")
    folder.train("data.format_prompt=p.jinja", *VALIDATED)
    return folder


@pytest.fixture
def again(finished, tmp_path):
    """A finished run of two steps, with all its files moved, and the same command."""
    folder = Project.__new__(Project)
    vars(folder).update(vars(finished), folder=shutil.copytree(finished.folder, tmp_path / "moved"))
    folder.config = folder.folder / "config.yaml"
    return folder, lambda *overrides: folder.train("data.format_prompt=p.jinja", *VALIDATED, *overrides)


def test_changes_are_printed_and_recorded_with_their_step(again, caplog):
    folder, train = again
    train("trainer.max_steps=3", "worker.actor.optim.lr=0.01", "data.seed=2", "worker.actor.max_tokens_per_pack=99")
    assert "worker.actor.optim.lr: 0.001 -> 0.01" in caplog.text and "best starts again" not in caplog.text
    (folder.folder / "p.jinja").write_text("{{ content }}!")
    run = train("trainer.max_steps=4", "worker.actor.optim.lr=0.01", "data.seed=2")
    assert "p.jinja has been edited" in caplog.text
    assert read(run, "experiment_inputs.json")["files"]["val/val"] == [f"{folder.folder}/val.jsonl"]
    assert f"Using 8 of 8 rows of train, from:\n  - {folder.folder}/train.jsonl" in caplog.text
    first, second = read(run, "experiment_inputs.json")["settings_history"]
    changes = {"data.seed": [1, 2], "worker.actor.optim.lr": [0.001, 0.01], "trainer.max_steps": [2, 3]}
    assert first == {"first_step": 3, "changes": changes}
    assert (second["first_step"], {*second["changes"]}) == (4, {"trainer.max_steps", "data.format_prompt"})
    assert json.dumps(first, separators=(",", ":")) in (run.folder / "report.html").read_text()


@pytest.mark.parametrize(
    "override",
    [
        "worker.actor.optim.lr=0.01",
        "algorithm.adv_estimator=rloo",
        "data.val_files=train.jsonl",
        "data.prompt_key=answer",
    ],
)
def test_a_finished_run_with_other_settings_is_not_rewritten(again, override, capsys):
    folder, train = again
    before = contents(folder.folder / "run")
    with pytest.raises(
        UserError, match=rf"(?s)finished run.*change trainer.experiment_name.*{override.split('=')[0]}: "
    ):
        train(override)
    arguments = [f"config={folder.config}", f"trainer.save_checkpoint_path={folder.folder}/run", override]
    assert main(["check", *arguments]) == 1 and "holds a finished run" in capsys.readouterr().out
    assert contents(folder.folder / "run") == before


def test_a_finished_run_keeps_its_record_and_trains_on_for_more_epochs(again):
    _, train = again
    assert read(train("trainer.max_steps=1"), "experiment_config.json")["trainer"]["max_steps"] == 2
    assert train("trainer.max_steps=null", "trainer.total_epochs=2").steps[-1] == 4


def test_a_cut_export_and_a_stale_tracker_are_repaired(again, finished):
    folder, train = again
    weights = folder.folder / "run/global_step_2/actor/huggingface/model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-100])
    (folder.folder / "run/checkpoint_tracker.json").write_text('{"last_global_step": 1}')  # as a kill may leave it
    tracker = read(train(), "checkpoint_tracker.json")
    assert weights.read_bytes() == whole and tracker["last_global_step"] == 2
    assert tracker["best_global_step"] == read(finished.run("run"), "checkpoint_tracker.json")["best_global_step"]


def test_with_another_reward_the_best_starts_again_and_the_old_one_stays(project):
    folder, settings = project(reward=BY_STEP.format({1: 9})), [*VALIDATED, "trainer.save_limit=1"]
    assert remove_exports(folder.train(*settings)).steps == [1, 2]
    (folder.folder / "reward.py").write_text(BY_STEP.format({3: 2}))
    remove_exports(folder.train(*settings, "trainer.max_steps=4"))
    run = folder.train(*settings, "trainer.max_steps=5")
    assert run.steps == [1, 3, 5] and read(run, "checkpoint_tracker.json")["best_global_step"] == 3


@pytest.mark.parametrize("version", ["today's", "0.1"])
def test_settings_that_change_what_the_tensors_mean_are_refused(project, version):
    folder, model = project(), "worker.actor.model."
    checkpoint = folder.train(f"{model}lora.rank=4", "trainer.max_steps=1").folder / "global_step_1"
    if version == "0.1":
        forget_settings(checkpoint)
    for change in ("lora.target_modules=q_proj", "lora.alpha=8", "lora.rank=0", "override_config.rms_norm_eps=0.1"):
        for how in (
            [],
            [f"trainer.load_checkpoint_path={checkpoint}"],
            ["trainer.val_only=true", "data.val_files=val.jsonl"],
        ):
            with pytest.raises(UserError, match=rf"(?s)would mean something else.*{change[:9]}"):
                folder.train(f"{model}lora.rank=4", model + change, *how)


def test_a_key_that_an_old_checkpoint_does_not_know_had_its_default(project):
    folder = project()
    checkpoint = folder.train().folder / "global_step_2"
    as_version_1(checkpoint, lambda state: state["settings"]["values"].pop("algorithm.skip_tied.enable"))
    with pytest.raises(UserError, match=r"algorithm\.skip_tied\.enable: false -> true"):
        folder.train("algorithm.skip_tied.enable=true")


def test_no_stored_adapter_is_dropped(project):
    folder = project("qwen2_5_vl")
    folder.train("worker.actor.model.lora.rank=2", "trainer.max_steps=1")
    with pytest.raises(UserError, match=r"visual.*lora_A.weight would be dropped"):
        folder.train("worker.actor.model={lora: {rank: 2}, freeze_vision_tower: true}")


def forget_settings(checkpoint):
    """Make it a checkpoint of the first release."""
    as_version_1(checkpoint, lambda state: state.pop("settings"))


def test_a_run_of_the_first_release_gets_the_guard_against_forged_turns(again, caplog):
    folder, train = again
    forget_settings(folder.folder / "run/global_step_2")
    run = train("trainer.max_steps=3")
    assert "data.control_tokens_as_text: false -> true (new in this release" in caplog.text
    assert read(run, "experiment_config.json")["data"]["control_tokens_as_text"] is True
    # That file is replaced now, so the old checkpoint has been given its own copy of the settings.
    stored = read_manifest(run.folder / "global_step_2")["state"]["settings"]["values"]
    assert (stored["trainer.max_steps"], stored["data.control_tokens_as_text"]) == (2, False)


def test_a_stop_in_the_last_validation_is_repaired_for_good(project, monkeypatch):
    folder = project(reward=BY_STEP.format({2: 9}))
    with monkeypatch.context() as patch:
        stop_in(patch, loop, "validate", lambda *arguments: arguments[-1] == 2)
        with pytest.raises(Interrupted):
            folder.train(*VALIDATED)
    for steps in (2, 2, 3):
        assert (
            read(folder.train(*VALIDATED, f"trainer.max_steps={steps}"), "checkpoint_tracker.json")["best_global_step"]
            == 2
        )


@pytest.mark.parametrize(
    "number", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGXCPU], ids=lambda x: x.name
)
def test_every_request_to_stop_saves(project, monkeypatch, number):
    before, folder = signal.signal(number, signal.SIG_DFL), project()
    stop_in(monkeypatch, Grpo, "prepare", lambda _, batch: batch.step == 2, number)
    with pytest.raises(Interrupted, match=number.name):
        folder.train()
    assert signal.signal(number, before) == signal.SIG_DFL and folder.run("run").steps == [1]


def test_a_stop_while_webrl_trains_its_critic_saves(project, monkeypatch):
    folder = project()
    stop_in(monkeypatch, WebRl, "_assign_advantages", lambda method, *_: method.workers.version == 1)
    with pytest.raises(Interrupted):
        folder.train("algorithm.adv_estimator=webrl", "trainer.save_freq=10", "trainer.max_steps=5")
    assert folder.run("run").steps == [2]


def test_a_deleted_image_is_skipped_as_in_the_unbroken_run(project, monkeypatch):
    folder = project("qwen2_5_vl", rows=[["image"], *[[]] * 7])
    images = [folder.folder / f"media/{name}-0-0-0.png" for name in ("train", "val")]
    settings = ["trainer={max_steps: 6, save_freq: 2}", "data={val_files: val.jsonl, max_bad_share: 0.3}"]
    with monkeypatch.context() as patch:
        update = Grpo.update
        patch.setattr(
            Grpo, "update", lambda *given: [each.unlink(missing_ok=True) for each in images] and update(*given)
        )
        unbroken = folder.train(*settings, name="unbroken")
    assert sum(unbroken.series("rollout/failed_rows")[2:]) >= 2
    for step in (4, 2):
        copy = shutil.copytree(unbroken.folder, folder.folder / f"from-{step}")
        for later in range(step + 2, 7, 2):
            shutil.rmtree(copy / f"global_step_{later}")
        with pytest.raises(UserError, match=r"set data\.on_bad_row=skip"):
            folder.train(*settings, name=copy.name)
        assert_identical(folder.train(*settings, "data.on_bad_row=skip", name=copy.name), unbroken)
    longer = folder.train(*settings, "trainer.max_steps=7", "data.on_bad_row=skip", name=copy.name)
    assert longer.series("val/responses")[-1] == 20 and longer.series("val/failed_responses")[-1] == 4


def test_rows_that_become_usable(project, caplog):
    folder = project()
    table, skip = folder.folder / "train.jsonl", "data.on_bad_row=skip"
    whole = table.read_text()
    table.write_text(whole.replace('"answer": "0"', '"answer": null'))
    short = ["data.max_prompt_length=40", "data.max_overlong_share=1"]
    checkpoint = folder.train(skip, *short).folder / "global_step_2"
    table.write_text(whole)
    same = [f"trainer.save_checkpoint_path={checkpoint.parent}", *short, "trainer.max_steps=3"]
    assert main(["check", f"config={folder.config}", *same]) == 0 and "1 rows that were invalid" in caplog.text
    with pytest.raises(UserError, match=r"(?s)different data.*data\.max_prompt_length: 40 -> 512"):
        folder.train("trainer.max_steps=3")
    folder.train("trainer.max_steps=3", f"trainer.load_checkpoint_path={checkpoint}", name="wider")
    assert "Using 8 of 8 rows" in caplog.text


def test_a_hidden_kwarg_that_is_no_credential_still_counts(project):
    folder = project(reward=REWARD.replace("score(items)", "score(items, **_)"))
    folder.train("worker.reward.reward_function_kwargs.metric_key=a")
    with pytest.raises(UserError, match=r"reward_function_kwargs: .* has been edited"):
        folder.train("worker.reward.reward_function_kwargs.metric_key=b")


def test_a_change_to_an_old_run_outlasts_a_stop_before_its_next_save(again, monkeypatch):
    folder, train = again
    forget_settings(folder.folder / "run/global_step_2")
    changed = ["trainer.max_steps=3", "worker.actor.model.override_config.max_position_embeddings=9000"]
    with monkeypatch.context() as patch:
        stop_in(patch, Grpo, "prepare")
        with pytest.raises(Interrupted):
            train(*changed)
    [resume] = read(train(*changed), "experiment_inputs.json")["settings_history"]
    new_default = "data.control_tokens_as_text"
    assert {*resume["changes"]} == {"trainer.max_steps", "worker.actor.model.override_config", new_default}


@pytest.mark.parametrize("name", ["run", "another"])
def test_a_repeated_command_does_not_go_back_again(again, name, caplog):
    folder, _ = again
    command = ["data.format_prompt=p.jinja", f"trainer.load_checkpoint_path={folder.folder}/run/global_step_1"]
    folder.train(*command, "trainer.max_steps=3", name=name)
    assert folder.train(*command, "trainer.max_steps=4", name=name).steps[-2:] == [3, 4]
    assert "Resuming from step 3" in caplog.text


def test_no_file_of_a_run_holds_a_credential(project, monkeypatch):
    folder = project(reward=REWARD.replace("score(items)", "score(items, **_)"))
    kwargs = "worker.reward.reward_function_kwargs={judges: [{api_key: %s}], password: 73737373}"
    folder.train(kwargs % "SWORDFISH", "trainer.max_steps=1")
    run = folder.train(kwargs % "SWORDFISH2")  # another key is no other experiment
    assert not [name for name, data in contents(run.folder).items() if b"SWORDFISH" in data or b"73737373" in data]
    assert {*read(run, "experiment_inputs.json")["settings_history"][0]["changes"]} == {"trainer.max_steps"}


@pytest.mark.parametrize("recorded", [True, False])
def test_verls_adapter_alone(project, caplog, recorded):
    folder, lora = project(), "worker.actor.model.lora={rank: 2, alpha: %d}"
    ours = {k: v for k, v in folder.train(lora % 16, name="ours").tensors().items() if k.startswith("model.")}
    actor = folder.folder / "run/global_step_2/actor"
    shutil.copytree(folder.model, actor / "huggingface", ignore=shutil.ignore_patterns("*.safetensors"))
    theirs = {f"base_model.{k.removesuffix('weight')}default.weight": v for k, v in ours.items()}
    torch.save(theirs, actor / "model_world_size_1_rank_0.pt")
    if recorded:
        (actor / "lora_train_meta.json").write_text('{"r": 2, "lora_alpha": 16, "task_type": "CAUSAL_LM"}')
        with pytest.raises(UserError, match=r"lora\.alpha=16"):
            folder.train(lora % 64, "trainer.max_steps=3")
        assert main(["merge", "--local_dir", str(actor)]) == 1
        assert main(["merge", "--local_dir", str(actor), "--base_model", str(folder.model)]) == 0
        exports = [
            folder.folder / name / "global_step_2/actor/huggingface/model.safetensors" for name in ("ours", "run")
        ]
        assert exports[0].read_bytes() == exports[1].read_bytes()
    run = folder.train(lora % 16, "trainer.max_steps=3", "worker.actor.optim.lr=0")
    torch.testing.assert_close({name: run.tensors()[name] for name in ours}, ours, atol=0, rtol=0)
    assert ("does not record its adapter's alpha" in caplog.text) != recorded
