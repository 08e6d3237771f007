import resource
import shutil

import pytest
import torch

from easyr1.cluster.collectives import groups_of
from easyr1.cluster.executor import WorkerLost
from easyr1.cluster.in_process import InProcessExecutor
from easyr1.cluster.machine import check_machine, claim_device, infiniband_problem, interface_of
from easyr1.cluster.ray_executor import in_gpu_order, likely_cause_of_death
from easyr1.cluster.ray_host import RankHost
from easyr1.cluster.worker import WorkerSpec
from easyr1.config.load import build_config
from easyr1.config.schema import Config, TrainerConfig
from easyr1.config.versions import installed_versions, unsupported
from easyr1.data.dataset import load_datasets
from easyr1.engines.registry import load_prompt_format
from easyr1.learner.loss import Losses
from easyr1.messages import UserError
from easyr1.methods.shared.policy_loss import PolicyLoss
from tests.support.prompts import config_for
from tests.support.runs import MIXED_ROWS

TWO_GPUS = Config(trainer=TrainerConfig(device="cuda", n_gpus_per_node=2))


def test_dockers_default_shared_memory_is_refused(monkeypatch):
    small = shutil.disk_usage("/")._replace(total=64 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: small)
    with pytest.raises(UserError, match=r"64 MB.*--shm-size"):
        check_machine(TWO_GPUS)


def test_a_driver_that_torch_cannot_use_is_explained(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")
    with pytest.raises(UserError, match=r"driver 580.*Update the driver"):
        claim_device(TWO_GPUS)


def test_a_worker_that_cannot_see_the_run_folder_refuses_to_start(tiny_model, tmp_path):
    with pytest.raises(UserError, match="a folder that every machine shares"):
        config = config_for(tiny_model("llama"))
        InProcessExecutor(WorkerSpec(config, Losses(PolicyLoss(config)), marker=tmp_path / "only-on-the-driver"))


def test_a_node_without_the_media_refuses_before_it_loads_a_model(project):
    folder = project("qwen2_5_vl", rows=MIXED_ROWS[1:], frame_lists=True)
    config = build_config(folder.config, ["data.val_files=val.jsonl"])
    paths = load_datasets(config, load_prompt_format(config)).media_paths()
    assert paths == tuple(str(folder.folder / f"media/{name}-1-0-0.png") for name in ("train", "val"))
    shutil.rmtree(folder.folder / "media")
    with pytest.raises(UserError, match=r"does not see .*train-1-0-0.png"):
        InProcessExecutor(WorkerSpec(config, Losses(PolicyLoss(config)), media_paths=paths))


def test_infiniband_that_a_container_hides(tmp_path, monkeypatch):
    config = Config(trainer=TrainerConfig(device="cuda", nnodes=2))
    assert infiniband_problem(config, tmp_path) is None
    (tmp_path / "sys/class/infiniband/mlx5_0").mkdir(parents=True)
    assert "--device=/dev/infiniband" in infiniband_problem(config, tmp_path)
    (tmp_path / "dev/infiniband/uverbs0").mkdir(parents=True)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**23, 2**23))
    assert "memlock" in infiniband_problem(config, tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    assert infiniband_problem(config, tmp_path) is None


def test_the_interface_comes_from_the_nodes_address():
    assert interface_of("127.0.0.3") == "lo" and interface_of("192.0.2.255") is None


def test_ranks_follow_their_gpus_within_a_node():
    assert in_gpu_order([0, 0, 0, 1, 1], ["10", "2", "0", "1", "0"]) == [2, 1, 0, 4, 3]


def test_a_death_after_the_collective_timeout_is_not_blamed_on_memory():
    assert "memory" in likely_cause_of_death(TWO_GPUS, 30)
    assert "collective_timeout (600 s)" in likely_cause_of_death(TWO_GPUS, 660)


@pytest.mark.parametrize(
    ("error", "is_retried"),
    [(ValueError("timeout must be positive, said nccl"), False), (torch.distributed.DistBackendError("NCCL"), True)],
)
def test_a_workers_error_is_retried_by_its_type_and_keeps_its_traceback(error, is_retried):
    def the_users_loss():
        raise error

    reply = RankHost().reply_to("run", [the_users_loss])
    assert isinstance(reply.error, WorkerLost) == is_retried and "in the_users_loss" in str(reply.error)


def test_the_groups_of_a_layout(tiny_model):
    settings = ["trainer.n_gpus_per_node=6", "worker.hybrid_engine=false", "worker.rollout.engine_num=2"]
    settings += ["worker.actor.fsdp.fsdp_size=2", "worker.actor.ulysses_size=2", "algorithm.disable_kl=true"]
    assert groups_of(config_for(tiny_model("llama"), *settings)) == {
        "the learners": [[0, 1, 2, 3]],
        "the actor's shards": [[0, 1], [2, 3]],
        "the actor's replicas": [[0, 2], [1, 3]],
        "the actor's Ulysses": [[0, 1], [2, 3]],
        "the weight sync": [[0, 4, 5]],
    }


def test_versions_outside_the_range_are_named():
    assert not unsupported(installed_versions()) and not unsupported({"torch": "2.11.0+cu130", "vllm": "0.32.1rc1"})
    old, new = unsupported({"torch": "2.9.1", "transformers": "5.28.0.dev0"})
    assert "torch 2.11 to 2.16, and this is 2.9.1" in old and "'transformers==5.27.*'" in new


def test_cudnns_attention_is_turned_off():
    torch.backends.cuda.enable_cudnn_sdp(True)
    claim_device(Config(trainer=TrainerConfig(device="cpu")))
    assert not torch.backends.cuda.cudnn_sdp_enabled()
