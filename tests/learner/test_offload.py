import pytest
import torch

from easyr1.learner.offload import Offloader
from easyr1.records import MiniBatch
from tests.support.offloading import OFFLOAD, offloading_on_cpu
from tests.support.prompts import CPU, learner_for, mixed_trunks
from tests.support.runs import MIXED_ROWS, assert_identical

pytestmark = pytest.mark.slow

KL = ["algorithm.disable_kl=false", "algorithm.use_kl_loss=true", "algorithm.kl_penalty=low_var_kl"]
RUNS = {
    "frozen tower": ["worker.actor.model.freeze_vision_tower=true"],
    "critic": ["algorithm.adv_estimator=gae", "worker.critic.offload={offload_params: true, offload_optimizer: true}"],
}


def test_tensors_leave_and_come_back_through_the_same_buffer():
    tensors = [torch.randn(3, 5), torch.randn(7).bfloat16(), torch.randn(9, 2)[2:5]]
    expected, offloader, places = [each.clone() for each in tensors], Offloader(tensors, CPU, pinned=True), set()
    for _ in range(2):
        offloader.offload()
        assert not any(each.untyped_storage().nbytes() for each in tensors)
        torch.testing.assert_close([*map(offloader.reachable, tensors)], expected, atol=0, rtol=0)
        places.add(offloader.reachable(tensors[0]).data_ptr())
        offloader.wait()
        torch.testing.assert_close(tensors, expected, atol=0, rtol=0)
        for each in (*tensors, *expected):
            each += 1
    assert len(places) == 1


def test_a_frozen_weight_that_is_restored_keeps_its_new_values():
    weight = torch.nn.Parameter(torch.zeros(4), requires_grad=False)
    offloader = Offloader([weight], CPU, pinned=True)
    offloader.offload()
    offloader.reachable(weight).fill_(1)  # on the host
    offloader.wait()
    offloader.reachable(weight).add_(1)  # on the device
    offloader.offload()
    offloader.wait()
    assert weight.tolist() == [2] * 4


@pytest.mark.parametrize(
    ("interval", "away"), [("step", [False, False, True]), ("update", [True] * 3), ("never", [False] * 3)]
)
def test_when_the_optimizers_state_leaves(tiny_model, interval, away):
    with offloading_on_cpu():
        learner = learner_for(tiny_model("llama"), *OFFLOAD, f"worker.offload_interval={interval}")
        trunks, seen = mixed_trunks(learner.policy.format), []
        for ends_step in (False, False, True):
            learner.update(MiniBatch.of(trunks), 1e-3, ends_step)
            seen.append(not any(each.untyped_storage().nbytes() for each in learner.optimizer.moments))
    assert seen == away


@pytest.mark.parametrize(("name", "interval"), [("frozen tower", "update"), ("critic", "step")])
def test_an_offloaded_run_that_resumes_is_the_plain_run(project, name, interval):
    folder = project("qwen2_5_vl", rows=MIXED_ROWS)
    settings = [*KL, *RUNS[name], "worker.actor.global_batch_size=2", "data.val_files=val.jsonl", "trainer.val_freq=1"]
    expected = folder.train(*settings, name="plain")
    with offloading_on_cpu():  # the validation before each save has sent the weights away
        folder.train(*settings, *OFFLOAD, f"worker.offload_interval={interval}", "trainer.max_steps=1")
        run = folder.train(*settings, *OFFLOAD, f"worker.offload_interval={interval}")
    assert_identical(run, expected)
