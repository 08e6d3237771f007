"""A run's memory plan, on CPU workers that are said to have a card."""

import json

import pytest
import torch

from easyr1.cluster.workers import Workers
from easyr1.engines.transformers.embedded import EmbeddedEngine
from easyr1.learner.learner import Learner
from easyr1.messages import UserError
from tests.support.offloading import OFFLOAD, offloading_on_cpu
from tests.support.runs import MIXED_ROWS, assert_identical

pytestmark = pytest.mark.slow

LAYERS = "perf/checkpointed_layers"


@pytest.fixture(autouse=True)
def card(monkeypatch):
    card = {"bytes": 80 * 2**30}
    monkeypatch.setattr(Workers, "card_memory", lambda _: card["bytes"])
    return card


def overflow(monkeypatch, owner, method, when):
    """The method runs out of memory whenever `when(itself, number of the call)` holds."""
    real, calls = getattr(owner, method), []

    def greedy(itself, *arguments, **options):
        calls.append(None)
        return torch.empty(2**55) if when(itself, len(calls)) else real(itself, *arguments, **options)

    monkeypatch.setattr(owner, method, greedy)


def test_the_choice_is_tried_printed_and_recorded_and_changes_no_result(project, monkeypatch, caplog):
    folder, rehearse, tried = project("qwen2_5_vl", rows=MIXED_ROWS), Learner.rehearse, []
    monkeypatch.setattr(Learner, "rehearse", lambda self, **packs: (tried.append(packs), rehearse(self, **packs)))
    kl = ["algorithm.disable_kl=false", "data.max_response_length=20"]
    run = folder.train(*kl)
    assert "Chosen for 80 GB per GPU: worker.actor.model.checkpointed_layers=0." in caplog.text
    assert run.series(LAYERS) == [0, 0]
    record = json.loads((run.folder / "global_step_2/checkpoint.json").read_text())["state"]["memory_plan"]
    assert record["overrides"] == {"worker.actor.model.checkpointed_layers": 0}
    [packs] = tried
    longest = max(run.series("prompt_length/max"))
    fullest = max(sum(trunk.tokens for trunk in pack.trunks) for pack in packs["training"])
    assert fullest >= 4 * (longest - 1 + 4 * 20) and all(trunk.media for trunk in packs["training"][-1].trunks)
    assert_identical(run, folder.train(*kl, "worker.actor.model.checkpointed_layers=2", name="explicit"))
    assert len(tried) == 1


def test_a_trial_that_overflows_moves_on_to_a_smaller_plan(project, monkeypatch, caplog):
    overflow(monkeypatch, Learner, "rehearse", lambda learner, _: learner.policy.layers.checkpointed == 0)
    assert project().train().series(LAYERS) == [2, 2]
    assert caplog.text.count("Restarting the workers with a smaller memory plan") == 1


def test_so_does_a_trial_that_leaves_too_little_spare(project, monkeypatch, caplog):
    monkeypatch.setattr("easyr1.cluster.services.learner.spare_share", lambda _: 0.01)
    assert project().train().series(LAYERS) == [2, 2] and "Restarting" not in caplog.text


def test_a_later_overflow_restarts_from_the_checkpoint_and_a_resume_keeps_the_smaller_plan(project, monkeypatch, card):
    folder = project()
    settings = ["worker.actor.global_batch_size=2", "trainer.save_freq=1"]
    expected = folder.train(*settings, "trainer.max_steps=5", name="unbroken")
    overflow(monkeypatch, Learner, "update", lambda _, call: call == 4)  # half of step 2 has moved the weights
    assert folder.train(*settings, "trainer.max_steps=3").series(LAYERS) == [0, 2, 2]
    assert folder.train(*settings, "trainer.max_steps=4").series(LAYERS)[3] == 2
    card["bytes"] *= 2  # on another card it chooses again
    run = folder.train(*settings, "trainer.max_steps=5")
    assert run.series(LAYERS)[4] == 0
    torch.testing.assert_close(run.tensors(), expected.tensors(), atol=0, rtol=0)
    assert run.series("reward/overall") == expected.series("reward/overall")


def test_when_the_smallest_plan_overflows_the_run_stops_and_says_what_to_change(project, monkeypatch, caplog):
    overflow(monkeypatch, Learner, "update", lambda *_: True)
    with pytest.raises(UserError, match=r"Out of memory in the update. Try"):
        project().train()
    assert caplog.text.count("Restarting the workers") == 1


def test_offloading_is_skipped_with_a_notice_and_comes_back_if_the_engine_overflows(project, monkeypatch, caplog):
    overflow(monkeypatch, EmbeddedEngine, "wake", lambda _, call: call == 2)
    with offloading_on_cpu():
        run = project().train(*OFFLOAD)
    first, second = (line for line in caplog.messages if line.startswith("Chosen"))
    assert "offload_interval=never" in first and "nothing is offloaded" in first and "offload_interval=step" in second
    assert run.series(LAYERS) == [0, 0]
