"""Engines on workers of their own, on real Ray. The driver is this process."""

import os
import shutil
import signal

import numpy as np
import pytest
import ray
import torch

from easyr1.cluster.ray_cluster import connected
from easyr1.cluster.separate import SeparateWorkers
from easyr1.cluster.workers import Workers
from easyr1.messages import UserError
from easyr1.training.rollout.sampler import Sampler
from tests.support.agents import WORKFLOW, agent_settings
from tests.support.prompts import assert_same_gradients, config_for
from tests.support.runs import MIXED_ROWS

pytestmark = pytest.mark.slow

SEPARATE = ["worker.hybrid_engine=false", "trainer.n_gpus_per_node=2"]
DUMP = "trainer.dump_rollouts=true"
# The default loss. It runs out of memory once on the last rank, as soon as a checkpoint exists.
GREEDY_LOSS = """
import os, pathlib, torch

def loss(inputs):
    here = pathlib.Path({folder!r})
    if os.environ.get("RANK") == "1" and (here / "run/global_step_1").exists() and not (here / "once").exists():
        (here / "once").touch()
        torch.empty(2**55)
    return -inputs.advantages * inputs.log_ratio.exp()
"""


@pytest.fixture(scope="module", autouse=True)
def cluster(tiny_model, shared_ray):
    with connected(config_for(tiny_model("llama"), "trainer.n_gpus_per_node=4")):
        yield


def process_of(engines):
    return ray.get(engines.executor.actors[0].__ray_call__.remote(lambda _: os.getpid()))


def tasks_by_step(run):
    return [(step, task) for step, split, task, _ in run.responses if split == "train"]


@pytest.mark.parametrize("agent", [False, True], ids=["two learners, by broadcast", "agent, two engines, by files"])
def test_the_defaults_train_as_shared_workers_do(project, agent):
    folder = project("qwen2_5_vl", rows=MIXED_ROWS)
    settings = [DUMP, "worker.actor.optim.lr=1e-5", "data.val_files=val.jsonl", "trainer.val_freq=1"]
    layout = [*SEPARATE, "trainer.n_gpus_per_node=3"]
    if agent:
        settings += [*agent_settings(folder, WORKFLOW), "worker.agent.kwargs.sees=true"]
        layout += ["worker.rollout.engine_num=2", "synchronizer.sync_method=checkpoint"]
    run, shared = folder.train(*settings, *layout), folder.train(*settings, name="shared")
    assert run.responses == shared.responses
    assert_same_gradients(run.gradients(), shared.gradients())
    assert run.series("rollout/staleness_max") == [0, 0] and max(run.series("rollout/logprob_gap_max")) < 1e-3
    assert all(0 < run.series(f"perf/{side}_idle_share")[-1] < 1 for side in ("engine", "trainer"))


def test_ppo_agrees_between_one_and_two_ranks(project):
    """It is here for the cluster. The critic splits its sequences, and the actor does not."""
    folder = project("qwen3_vl", rows=MIXED_ROWS)
    settings = ["algorithm.adv_estimator=gae", "worker.actor.optim.lr=1e-5", "worker.critic.optim.lr=1e-5", DUMP]
    two = folder.train(*settings, "trainer.n_gpus_per_node=2", "worker.critic.ulysses_size=2", name="two")
    one = folder.train(*settings, name="one")
    assert two.responses == one.responses
    for role in ("actor", "critic"):
        assert_same_gradients(two.gradients(role=role), one.gradients(role=role))


def test_one_step_ahead_learns_and_survives_its_engines_death(project, monkeypatch, caplog):
    folder, collect, victims = project(), Sampler.collect, []

    def deadly(sampler, step, watch):
        if step == 5 and not victims:
            victims.append(process_of(sampler.rollouts.workers.engines))
            os.kill(victims[0], signal.SIGKILL)
        return collect(sampler, step, watch)

    on_policy = folder.train(DUMP, "trainer.max_steps=12", name="shared")
    monkeypatch.setattr(Sampler, "collect", deadly)
    run = folder.train(*SEPARATE, DUMP, "synchronizer.sync_offset=1", "trainer.max_steps=12")
    assert "Restarting the engines" in caplog.text
    assert tasks_by_step(run) == tasks_by_step(on_policy)
    staleness = run.series("rollout/staleness_mean")
    assert staleness[:4] == [0, 1, 1, 1] and staleness[6:] == [1] * 6 and max(staleness) == 1
    rewards = run.series("reward/overall")
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.1
    assert run.series("actor/importance_weight")[1] != pytest.approx(1, abs=1e-4)


def test_an_engine_that_freezes_before_a_sync_is_replaced(project, monkeypatch, caplog):
    publish = SeparateWorkers.update_weights

    def freezing(workers):
        if workers.version == 1 and "Restarting" not in caplog.text:
            os.kill(process_of(workers.engines), signal.SIGSTOP)
        publish(workers)

    monkeypatch.setattr(SeparateWorkers, "update_weights", freezing)
    run = project().train(*SEPARATE, "synchronizer.sync_timeout=10")
    assert "engine rank 0 does not answer in is_alive" in caplog.text and run.steps == [2]


def test_an_error_in_generation_leaves_the_workers_able_to_save(project, monkeypatch):
    def out_of_memory(rank):
        rank.host.worker.engine.step = lambda: torch.empty(2**55)

    folder, collect = project(), Sampler.collect

    def failing(sampler, step, watch):
        if step == 2:
            ray.get(sampler.rollouts.workers.executor.actors[1].__ray_call__.remote(out_of_memory))
        return collect(sampler, step, watch)

    monkeypatch.setattr(Sampler, "collect", failing)
    with pytest.raises(UserError, match="Rank 1: Out of memory in generation"):
        folder.train("trainer.n_gpus_per_node=2")
    assert folder.run("run").steps == [1]


def test_a_fixed_interval_and_a_resume_with_batches_in_flight(project):
    folder = project()
    settings = [*SEPARATE, DUMP, "synchronizer={sync_interval: 2, sync_offset: 1}", "trainer.save_freq=3"]
    whole = folder.train(*settings, "trainer.max_steps=8", name="whole")
    # Batch j has the weights of step 2 * floor(max(0, j - 2) / 2).
    assert whole.series("rollout/staleness_max") == [0, 1, 2, 1, 2, 1, 2, 1]
    moved = shutil.copytree(whole.folder, folder.folder / "run")
    for step in (6, 8):
        shutil.rmtree(moved / f"global_step_{step}")
    resumed = folder.train(*settings, "trainer.max_steps=8", "synchronizer.sync_style=dynamic_by_trainer")
    assert tasks_by_step(resumed) == tasks_by_step(whole)
    assert max(resumed.series("rollout/staleness_max")) <= 2


def test_the_explorer_may_ask_and_validation_sees_the_newest_weights(project):
    folder = project()
    settings = [*SEPARATE, "synchronizer={sync_interval: 2, sync_offset: 1, sync_style: dynamic_by_explorer}"]
    validation = ["data.val_files=val.jsonl", "trainer.val_freq=4"]
    run = folder.train(*settings, *validation, "trainer.max_steps=9", "trainer.save_freq=4")
    assert 1 <= max(run.series("rollout/staleness_max")) <= 2
    checkpoint = f"trainer.load_checkpoint_path={run.folder}/global_step_4"
    alone = folder.train(*validation, checkpoint, "trainer.val_only=true", name="evaluation")
    assert alone.series("val/reward_score") == run.series("val/reward_score")[1:2]


def test_an_overflow_on_one_of_two_ranks_restarts_both(project, caplog, monkeypatch):
    """It is here for the cluster."""
    monkeypatch.setattr(Workers, "card_memory", lambda _: 80 * 2**30)
    folder = project()
    (folder.folder / "loss.py").write_text(GREEDY_LOSS.format(folder=str(folder.folder)))
    settings = ["trainer.max_steps=4", "trainer.save_freq=1", "worker.actor.optim.lr=1e-5"]
    run = folder.train(*settings, "trainer.n_gpus_per_node=2", "worker.actor.loss_type=loss.py:loss")
    assert "Rank 1: Out of memory in the update. Restarting" in caplog.text
    assert run.series("perf/checkpointed_layers")[::3] == [0, 2]
    assert_same_gradients(run.gradients(), folder.train(*settings, name="one").gradients())
