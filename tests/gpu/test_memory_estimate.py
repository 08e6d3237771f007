"""`easyr1 check`'s estimate against the peak of CUDA's allocator, for a vision model of about 1B parameters."""

import gc

import pytest

pytest.importorskip("omegaconf")

import torch
import torch.distributed as dist

from easyr1.engines.registry import load_prompt_format
from easyr1.learner.ranks import Ranks
from tests.support.memory import estimate_for, full_trunks, update
from tests.support.prompts import config_for, grpo_learner
from tests.support.simulated_gpu import SIMULATED
from tests.support.tiny_models import build

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(SIMULATED, reason="needs CUDA's allocator and kernels")]
CUDA, GB, ACTOR = torch.device("cuda", 0), 2**30, "worker.actor."
TEXT = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 16, "vocab_size": 65536}
TEXT |= {"num_attention_heads": 16, "num_key_value_heads": 4, "initializer_range": 0.02}
VISION = {"hidden_size": 768, "intermediate_size": 2048, "depth": 8, "num_heads": 12, "initializer_range": 0.02}
BASE = ["trainer.device=cuda", "trainer.n_gpus_per_node=1", "data.max_response_length=768", "worker.rollout.n=4"]
BASE += [f"{ACTOR}max_tokens_per_pack=8192", f"{ACTOR}use_torch_compile=false"]
CASES = {
    "full weights and a reference": ["algorithm.disable_kl=false", "algorithm.use_kl_loss=true"],
    "LoRA without checkpointing": [
        f"{ACTOR}model.lora.rank=32",
        f"{ACTOR}model.freeze_vision_tower=true",
        f"{ACTOR}model.enable_gradient_checkpointing=false",
    ],
    "compiled, 5 layers checkpointed": [f"{ACTOR}use_torch_compile=true", f"{ACTOR}model.checkpointed_layers=5"],
    "compiled, none checkpointed": [f"{ACTOR}use_torch_compile=true", f"{ACTOR}model.checkpointed_layers=0"],
    "bf16 with offload, compiled": [
        f"{ACTOR}fsdp.torch_dtype=bf16",
        f"{ACTOR}optim.strategy=adamw_bf16",
        f"{ACTOR}offload.offload_optimizer=true",
        f"{ACTOR}use_torch_compile=true",
    ],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build("qwen2_5_vl", tmp_path_factory.mktemp("billion"), TEXT, VISION, "cuda", torch.bfloat16)


@pytest.fixture
def one_rank():
    """FSDP does the mixed precision, so one rank needs a process group too."""
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield Ranks(CUDA)
    dist.destroy_process_group()


def peak(work):
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("case", CASES)
def test_the_memory_estimate(model, one_rank, case, record_property):
    gc.collect()
    torch.cuda.empty_cache()
    others = torch.cuda.memory_allocated()  # left by earlier tests
    config = config_for(model, *BASE, *CASES[case])
    prompt_format = load_prompt_format(config)
    trunks = full_trunks(config, prompt_format, groups=4, text_tokens=420, image_side=672)
    learner = grpo_learner(config, prompt_format, one_rank)
    update(learner, trunks)  # creates the optimizer's state
    measured = {
        "update": peak(lambda: update(learner, trunks)) - others,
        "scoring": peak(lambda: learner.compute_log_probs(trunks, "reference" if config.uses_kl else "actor")) - others,
    }

    estimate = estimate_for(config, prompt_format, trunks, torch.cuda.get_device_properties(CUDA).total_memory)
    updating = max(estimate.update(), estimate.optimizer_step(), key=lambda phase: phase.tensors)
    estimated = {"update": updating.tensors, "scoring": estimate.scoring().tensors}
    figure = ", ".join(f"{name} {estimated[name] / GB:.2f} / {measured[name] / GB:.2f}" for name in measured)
    record_property("figure", f"estimated / measured GB: {figure}")
    print(f"\n{case}: estimated / measured GB: {figure}")
    print(f"  {torch.cuda.memory_reserved() / GB:.2f} GB reserved, and {updating.total / GB:.2f} with the overhead")
    print("  " + ", ".join(f"{name} {size / GB:.2f}" for name, size in updating.parts.items()))
    assert all(0.9 < estimated[name] / measured[name] < 1.3 for name in measured), figure
