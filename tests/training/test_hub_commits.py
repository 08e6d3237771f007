"""A Hub model whose `main` moves under a run. The Hub's real client reads a cache that the test lays out."""

import json
import shutil

import huggingface_hub.constants
import pytest

import easyr1
from easyr1.checkpoint import manifest
from easyr1.checkpoint.export import export
from easyr1.cluster.in_process import InProcessExecutor
from easyr1.messages import UserError
from easyr1.models import source
from tests.support.runs import as_version_1, assert_identical

FIRST, SECOND = "a" * 40, "b" * 40
ACTOR = "worker.actor.model.model_path=org/actor"


class Hub:
    def __init__(self, cache, model, monkeypatch):
        self.model, self.monkeypatch, self.cache = model, monkeypatch, cache
        self.names = ["actor", "tokenizer", "critic", "teacher"]
        self.push(FIRST)
        self.move_cache()

    def push(self, commit, broken=False):
        """A new `main` in every repository. Whatever reads a broken one fails."""
        for name in self.names:
            repository = self.cache / f"models--org--{name}"
            snapshot = shutil.copytree(self.model, repository / "snapshots" / commit)
            for file in snapshot.iterdir() if broken else ():
                file.write_text("broken")
            (repository / "refs").mkdir(exist_ok=True)
            (repository / "refs/main").write_text(commit)

    def move_cache(self):
        """Go on as a new process on another machine would."""
        self.cache = self.cache.rename(f"{self.cache}-moved")
        self.monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(self.cache))
        source.forget_commits()
        source._snapshot.cache_clear()


@pytest.fixture
def hub(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return Hub(tmp_path / "hub", tiny_model("llama"), monkeypatch)


@pytest.mark.parametrize(
    "others",
    [
        ["algorithm.adv_estimator=gae", "worker.critic.model.model_path=org/critic"],
        ["algorithm.method=distill", "worker.teacher.model_path=org/teacher"],
    ],
    ids=["critic", "teacher"],
)
def test_workers_and_a_resume_read_the_commits_that_the_run_began_with(project, hub, monkeypatch, others):
    folder, start_worker = project(), InProcessExecutor.__init__
    settings = [ACTOR, "worker.actor.model.tokenizer_path=org/tokenizer", "trainer.save_freq=1", *others]
    unbroken = folder.train(*settings, name="unbroken")

    def start_after_a_push(executor, spec):
        hub.push(SECOND, broken=True)
        source.forget_commits()  # a worker on Ray knows only its spec
        start_worker(executor, spec)

    with monkeypatch.context() as patch:
        patch.setattr(InProcessExecutor, "__init__", start_after_a_push)
        folder.train(*settings, "trainer.max_steps=1")
    hub.move_cache()
    assert_identical(folder.train(*settings), unbroken)
    with pytest.raises(UserError, match="cannot read org/actor"):  # a new run gets the new commit
        folder.train(*settings, name="new")


def test_a_checkpoint_without_the_record_resumes_and_a_lost_commit_is_replaced(project, hub, caplog):
    folder = project()
    checkpoint = folder.train(ACTOR, "trainer.max_steps=1").folder / "global_step_1"
    assert manifest.read_manifest(checkpoint)["state"]["hub_commits"] == {"org/actor": FIRST}
    as_version_1(checkpoint)
    hub.push(SECOND, broken=True)
    assert folder.train(ACTOR).steps == [1, 2]

    hub.push("c" * 40)  # its history is squashed
    shutil.rmtree(hub.cache / "models--org--actor/snapshots" / FIRST)
    hub.move_cache()
    assert folder.train(ACTOR, "trainer.max_steps=3").steps == [1, 2, 3]
    assert f"began with commit {FIRST} of org/actor" in caplog.text


def test_an_adapter_is_exported_and_evaluated_on_its_own_base(project, hub, tmp_path):
    folder = project()
    actor = folder.train(ACTOR, "worker.actor.model.lora.rank=2").folder / "global_step_2/actor"
    hub.push(SECOND, broken=True)
    hub.move_cache()
    merged = export(actor, tmp_path / "merged") / "model.safetensors"
    assert merged.read_bytes() == (actor / "huggingface/model.safetensors").read_bytes()
    adapter = export(actor, tmp_path / "adapter", lora="adapter")
    settings = json.loads((adapter / "adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("org/actor", FIRST)
    results = easyr1.evaluate(folder.config, adapter, ["data.val_files=val.jsonl"], output=tmp_path / "out")
    assert results["results"][0]["prompts"] == 5
