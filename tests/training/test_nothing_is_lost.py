"""What a run saves, keeps and sends away when the config says nothing about it."""

import json
import shutil
import threading

import pytest
from safetensors.torch import load_file, save_file

import easyr1
from easyr1.checkpoint.remote import RemoteStore
from easyr1.checkpoint.run_folder import RunFolder
from easyr1.cli.main import main
from easyr1.config.load import build_config
from easyr1.memory.storage import StorageNeeds
from easyr1.messages import UserError
from easyr1.training import saving
from easyr1.training.disk_space import disk_need
from easyr1.training.loop import Loop
from tests.methods.test_sft import rewrite
from tests.support.runs import as_version_1, assert_identical

BY_STEP = "def score(items): return [{2: 0.44, 3: 0.08}.get(i['step'], 0) + n % 2 / 100 for n, i in enumerate(items)]"
VALIDATED = ["data.val_files=val.jsonl", "trainer.val_freq=1"]


@pytest.fixture
def saves(monkeypatch):
    """The steps that are saved, and the most checkpoints that lay in the folder at once."""
    seen, commit = {"steps": [], "most": 0}, RunFolder.commit

    def noting(folder, step, *arguments):
        path = commit(folder, step, *arguments)
        seen["steps"].append(step)
        seen["most"] = max(seen["most"], len(folder.steps()))
        return path

    monkeypatch.setattr(RunFolder, "commit", noting)
    return seen


@pytest.fixture
def slow_steps(monkeypatch):
    """Each step takes 11 minutes by the saver's clock, and a save is written by the end of the next."""
    clock, train = type("Clock", (), {"now": 0.0, "sleep": staticmethod(saving.time.sleep)}), Loop.train
    clock.monotonic = lambda: clock.now

    def slowly(loop, step):
        train(loop, step)
        loop.progress.saver.wait()
        clock.now += 11 * 60

    monkeypatch.setattr(saving, "time", clock)
    monkeypatch.setattr(Loop, "train", slowly)


@pytest.mark.parametrize(
    ("settings", "saved", "kept"),
    [
        ([], [2, 4, 6, 7], [7]),
        (["trainer.save_freq=3"], [2, 3, 5, 6, 7], [3, 6, 7]),
        (["trainer.save_every_minutes=30"], [3, 6, 7], [3, 6, 7]),
        (["trainer.save_every_minutes=null"], [7], [7]),
    ],
)
def test_no_more_than_30_minutes_go_unsaved(project, tmp_path, saves, slow_steps, settings, saved, kept):
    run = project().train("trainer.max_steps=7", f"trainer.remote_checkpoint_path={tmp_path}/remote", *settings)
    assert (saves["steps"], run.steps) == (saved, kept)
    assert [each.step for each in RemoteStore(f"{tmp_path}/remote").read_index().checkpoints] == kept


def test_the_best_validated_weights_are_kept_and_the_disks_need_is_what_it_takes(project, saves, slow_steps, caplog):
    folder, settings = project(reward=BY_STEP), [*VALIDATED, "trainer.max_steps=5"]
    need = disk_need(build_config(folder.config, settings), StorageNeeds(10, 0, 1, 0), RunFolder(folder.folder), 0, 5)
    run = folder.train(*settings)
    assert (saves["steps"], run.steps) == ([1, 2, 4, 5], [2, 5])
    assert json.loads((run.folder / "checkpoint_tracker.json").read_text())["best_global_step"] == 2
    assert "was best at step 2" in caplog.text and need == (saves["most"], 10 * saves["most"])


def test_a_step_does_not_wait_for_a_saves_files(project, monkeypatch):
    stepped, describe, train = threading.Event(), saving.write_description, Loop.train
    monkeypatch.setattr(saving, "write_description", lambda *given: (waits.append(stepped.wait(60)), describe(*given)))
    monkeypatch.setattr(Loop, "train", lambda loop, step: (train(loop, step), step == 2 and stepped.set()))
    waits = []
    project().train("trainer.save_freq=1")
    assert waits == [True, True]


@pytest.mark.parametrize(
    ("settings", "checkpoints"),
    [(["trainer.save_freq=5"], 10), (["trainer.save_freq=5", "trainer.save_limit=3"], 4), ([], 2)],
)
def test_too_little_disk_is_refused_by_the_true_need(project, monkeypatch, capsys, settings, checkpoints):
    folder, settings = project(), ["trainer.max_steps=45", *settings]
    monkeypatch.setattr(RunFolder, "free_bytes", lambda _: 5 * 2**20)  # one checkpoint has 3.5 MB
    with pytest.raises(UserError, match=f"With up to {checkpoints} checkpoints at once.*Free some room"):
        folder.train(*settings)
    assert not (folder.folder / "run").exists()
    assert main(["check", f"config={folder.config}", *settings]) == 1
    assert f"With up to {checkpoints} checkpoints" in capsys.readouterr().out


def test_pruning_leaves_a_result_and_a_users_file(project, caplog):
    folder, settings = project(), ["trainer.save_freq=1", "trainer.save_limit=2"]
    run = folder.train(*settings)
    (notes := run.folder / "global_step_1/actor/huggingface/notes.txt").write_text("mine")
    folder.train(*settings, "trainer.max_steps=5", "trainer.save_limit=1")
    assert run.steps == [1, 2, 5] and notes.read_text() == "mine"
    assert (run.folder / "global_step_2/actor/huggingface/model.safetensors").exists()
    assert "since it holds an exported model" in caplog.text and "notes.txt, which the run did not" in caplog.text


def test_a_damaged_checkpoint_gives_way_to_its_remote_copy(project, tmp_path):
    folder, remote = project(), f"trainer.remote_checkpoint_path={tmp_path}/remote"
    expected, run = folder.train(name="unbroken"), folder.train(remote, "trainer.max_steps=1")
    (run.folder / "global_step_1/actor/__0_0.distcp").write_bytes(b"cut")
    assert_identical(folder.train(remote), expected)
    assert (run.folder / "global_step_1.replaced_1").exists()


def test_only_the_models_own_files_leave(project, tmp_path, capsys):
    folder = project()
    base = shutil.copytree(folder.model, tmp_path / "base")
    for name in ("token.txt", "secrets.json", "train.py", "tokenizer_notes.md", "helpers.py", "LICENSE"):
        (base / name).write_text("{}")
    (base / "own_model.py").write_text("from .helpers import x")
    config = json.loads((base / "config.json").read_text()) | {"auto_map": {"AutoModel": "own_model.Model"}}
    (base / "config.json").write_text(json.dumps(config))
    checkpoint = folder.train(f"worker.actor.model.model_path={base}").folder / "global_step_2"
    exported = {path.name for path in (checkpoint / "actor/huggingface").glob("[!.]*")}
    own = {path.name for path in folder.model.iterdir()}
    assert exported - own == {"own_model.py", "helpers.py", "LICENSE", "README.md", "easyr1_training.json"}

    (checkpoint / "notes.txt").write_text("mine")
    (checkpoint / "actor/huggingface/token.txt").write_text("hf_...")
    names = ["--repo_id=me/runs", "--environment=e", "--model=m", "--method=grpo", "--content=full", "--dry-run"]
    capsys.readouterr()
    assert main(["upload", "--local_dir", str(checkpoint), *names]) == 0
    listed = capsys.readouterr().out
    assert all(f"/hf/{name}\n" in listed for name in exported - {"model.safetensors"})
    assert "__0_0.distcp" in listed and "notes.txt" not in listed and "token.txt" not in listed


def test_an_adapter_is_not_resumed_on_a_base_that_differs_in_a_few_rows(project, tmp_path):
    folder = project("qwen2")
    base = shutil.copytree(folder.model, tmp_path / "base")
    settings = [f"worker.actor.model.model_path={base}", "worker.actor.model.lora.rank=4"]
    folder.train(*settings, "trainer.max_steps=1")
    weights = {name: weight.clone() for name, weight in load_file(base / "model.safetensors").items()}
    weights["lm_head.weight"][64:90] += 1
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="was trained on another model"):
        folder.train(*settings)


def test_extending_a_cosine_run_says_what_happens_to_the_rate(project, caplog):
    folder, cosine = project(), "worker.actor.optim.lr_scheduler_type=cosine"
    folder.train(cosine)
    _, before, now = folder.train(cosine, "trainer.max_steps=3").series("actor/lr")
    assert f"The learning rate goes from {before:.3g} to {now:.3g} at step 3" in caplog.text


def test_a_run_of_an_earlier_release_resumes_and_says_what_changed(project, caplog):
    folder, kl = project(), "algorithm.disable_kl=false"
    rewrite(
        folder.folder / "train.jsonl", lambda n, row: row | {"system": "Be brief.", "prompt": "x" * 600 * (n > 5) + "?"}
    )
    old = ["algorithm.use_kl_loss=false", "data.reward_only_columns=[system]", "data.max_overlong_share=1"]
    checkpoint = folder.train(kl, *old, "trainer.max_steps=1").folder / "global_step_1"

    def without_later_keys(state):
        del (
            state["settings"]["values"]["data.reward_only_columns"],
            state["settings"]["values"]["data.max_overlong_share"],
        )

    as_version_1(checkpoint, without_later_keys)
    folder.train(kl, "trainer.max_steps=1")  # it stays finished
    assert folder.train(kl).steps == [1, 2]
    assert "algorithm.use_kl_loss: false -> true (new in this release" in caplog.text
    assert "The column 'system': ignored -> in the prompt" in caplog.text


def test_a_refused_command_leaves_the_list_of_stages_and_an_unfinished_run_is_named(project, monkeypatch, caplog):
    monkeypatch.setattr("easyr1.training.stages.call_in_child", lambda function, *arguments: function(*arguments))
    folder = project()
    plain, root = folder.config.read_text(), folder.folder / "run"
    folder.config.write_text(f"{plain}stages: [{{name: a}}, {{name: b}}]")
    folder.train("trainer.max_steps=1")
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    folder.config.write_text(f"{plain}stages: [{{name: a}}, {{name: renamed}}]")
    with pytest.raises(UserError, match="a finished run"):
        folder.train("trainer.max_steps=1", "data.seed=2")
    assert {path: path.read_bytes() for path in root.rglob("*") if path.is_file()} == before
    shutil.rmtree(root / "2_b")
    [model] = easyr1.evaluate(folder.config, root, ["data.val_files=val.jsonl"], output=folder.folder / "out")["models"]
    assert model["label"] == "run (step 1, unfinished)" and "has not finished" in caplog.text
