"""The real command on real Ray, with CPU workers on gloo."""

import json
import os
import shutil
import signal

import psutil
import pytest

from easyr1.cluster.workers import balanced_partitions
from tests.support.prompts import assert_same_gradients
from tests.support.ray_nodes import two_ray_nodes
from tests.support.runs import MIXED_ROWS, Project, alive, children, wait_for
from tests.support.tiny_models import build

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ray")]

SETTINGS = [
    *("data.rollout_batch_size=8", "worker.actor.optim.lr=1e-5", "data.val_files=val.jsonl", "trainer.save_freq=1"),
    *("algorithm.disable_kl=false", "algorithm.use_kl_loss=true", "algorithm.kl_penalty=low_var_kl"),
    *("trainer.dump_rollouts=true", "worker.actor.max_tokens_per_pack=200"),
]
TWO = "trainer.n_gpus_per_node=2"

# The default loss, but for one rank at one call of it.
FAULTY_LOSS = """
import os, pathlib, signal, time

def loss(inputs):
    once = pathlib.Path({marker!r})
    if os.environ.get("RANK") == "1" and not once.exists() and pathlib.Path({after!r}).exists():
        once.touch()
        {fault}
    ratio = (inputs.log_probs - inputs.old_log_probs).exp()
    return -inputs.advantages * ratio
"""


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory, tiny_model):
    folder = Project(tmp_path_factory.mktemp("ray"), tiny_model("qwen3_vl"), MIXED_ROWS)
    return folder, folder.train(*SETTINGS, name="one")


def assert_same_training(run, expected):
    assert run.responses == expected.responses
    assert_same_gradients(run.gradients(), expected.gradients())
    assert run.series("val/reward_score") == expected.series("val/reward_score")
    assert run.series("actor/kl_loss") == pytest.approx(expected.series("actor/kl_loss"), rel=1e-2, abs=1e-7)
    assert max(run.series("rollout/logprob_gap_max")) < 1e-3


@pytest.fixture(scope="module")
def two_ranks(one_rank):
    folder, _ = one_rank
    timeline = f"trainer.ray_timeline={folder.folder}/timeline.json"
    return folder.command(*SETTINGS, TWO, timeline, name="two", cold=True)


def test_two_ranks_train_as_one_does(one_rank, two_ranks):
    folder, expected = one_rank
    assert_same_training(two_ranks, expected)
    assert json.loads((folder.folder / "timeline.json").read_text())
    wait_for(lambda: not folder.processes(), 20)


@pytest.mark.parametrize(
    "layout",
    [
        ["trainer.n_gpus_per_node=3"],
        ["trainer.n_gpus_per_node=4", "worker.actor.fsdp.fsdp_size=2", "worker.ref.fsdp.fsdp_size=2"],
        [TWO, "worker.actor.ulysses_size=2"],
    ],
    ids=["three ranks", "hybrid sharding", "ulysses"],
)
def test_other_layouts_train_as_one_rank_does(one_rank, layout, request):
    folder, expected = one_rank
    assert_same_training(folder.command(*SETTINGS, *layout, name=request.node.callspec.id), expected)


@pytest.mark.parametrize("layout", [[], ["trainer.n_gpus_per_node=3", "worker.actor.ulysses_size=3"]], ids=["1", "3"])
def test_saved_on_two_ranks_and_resumed_on_another_number(one_rank, two_ranks, layout):
    folder, _ = one_rank
    copy = shutil.copytree(two_ranks.folder, folder.folder / f"resumed-{len(layout)}")
    shutil.rmtree(copy / "global_step_2")
    run = (folder.command if layout else folder.train)(*SETTINGS, *layout, name=copy.name)
    assert_same_training(run, two_ranks)


def faulty_loss(folder, fault, after="."):
    source = FAULTY_LOSS.format(marker=str(folder.folder / "fired"), fault=fault, after=str(folder.folder / after))
    (folder.folder / "loss.py").write_text(source)
    return "worker.actor.loss_type=loss.py:loss"


def watch_to_the_end(folder, process):
    """The output, once every process that the run ever had is gone."""
    seen = set()
    wait_for(lambda: seen.update(children(psutil.Process(process.pid))) or process.poll() is not None)
    output = process.communicate()[0]
    wait_for(lambda: not alive(seen) and not folder.processes(), 20)
    return output


def test_a_stuck_rank_is_named_and_no_process_is_left(project):
    folder = project()
    process = folder.start(TWO, faulty_loss(folder, "time.sleep(1000)"), "trainer.collective_timeout=20", cold=True)
    output = watch_to_the_end(folder, process)
    assert process.returncode == 1 and "Traceback" not in output
    assert "rank 1 does not answer in update" in output


def test_ctrl_c_saves_and_no_process_is_left(project):
    folder = project()
    process = folder.start(TWO, "trainer.max_steps=100000", cold=True)
    wait_for((folder.folder / "run" / "experiment_log.jsonl").exists, process=process)
    os.killpg(process.pid, signal.SIGINT)
    output = watch_to_the_end(folder, process)
    assert process.returncode == 130 and "Traceback" not in output
    assert folder.run("run").steps == [folder.run("run").log[-1]["step"]]


def test_no_process_outlives_a_killed_driver(project):
    folder = project()
    process = folder.start(TWO, "trainer.max_steps=100000", cold=True)
    driver = psutil.Process(process.pid)
    wait_for(lambda: any("RankActor" in each.name() for each in alive(children(driver))), process=process)
    seen = children(driver)
    process.kill()
    wait_for(lambda: not alive(seen) and not folder.processes(), 20)


@pytest.fixture(scope="module")
def two_nodes():
    with two_ray_nodes() as environment:
        yield environment


def test_a_worker_killed_mid_step_on_another_node_is_named_and_restarted(project, two_nodes):
    folder = project("qwen2_5_vl", rows=MIXED_ROWS)
    loss = faulty_loss(folder, "os.kill(os.getpid(), signal.SIGKILL)", after="run/global_step_1")
    settings = [
        loss,
        "trainer.save_freq=1",
        "trainer.max_steps=4",
        "trainer.dump_rollouts=true",
        "worker.actor.optim.lr=1e-5",
    ]
    run = folder.command(*settings, "trainer.nnodes=2", "trainer.max_restarts=1", env=two_nodes)
    assert "rank 1 died in update" in run.output and "Restarting the workers (1 of 1)" in run.output
    assert [line["step"] for line in run.log] == [1, 2, 3, 4]
    expected = folder.train(*settings, name="unbroken")
    assert run.responses == expected.responses
    assert_same_gradients(run.gradients(), expected.gradients())


def test_more_gpus_than_the_cluster_has_is_an_error_not_a_wait(project, two_nodes):
    process = project().start("trainer.device=cuda", "trainer.nnodes=2", "trainer.n_gpus_per_node=8", env=two_nodes)
    assert "its nodes have [0, 0] GPUs" in process.communicate()[0]
    assert process.returncode == 1


def test_partitions_are_balanced_by_cost():
    assert balanced_partitions([5, 9, 1, 4, 4, 1], 3) == [[1], [0, 2, 5], [3, 4]]
    assert balanced_partitions([3], 2) == [[0], []]


@pytest.mark.parametrize("method", ["sft", "distill"])
def test_sft_and_distillation_on_two_ranks_equal_one(project, tmp_path, method):
    folder = project("qwen2_5_vl", rows=MIXED_ROWS)
    settings = [f"algorithm.method={method}", "trainer.max_steps=1", "data.max_prompt_length=2000"]
    if method == "sft":
        settings += ["data.response_key=answer", "worker.reward.reward_function=", "data.val_files=val.jsonl"]
    else:
        settings += [f"worker.teacher.model_path={build('qwen2_5_vl', tmp_path / 'teacher', {'num_hidden_layers': 3})}"]
    one = folder.train(*settings, name="one")
    two = folder.train(*settings, "trainer.n_gpus_per_node=2", "worker.actor.ulysses_size=2")
    assert_same_gradients(two.gradients(), one.gradients())
