from unittest import mock

import pytest
import torch

from easyr1.engines.registry import load_prompt_format, merged_modules, warn_of_merging
from easyr1.learner.ranks import Ranks
from easyr1.messages import UserError
from easyr1.records import MiniBatch
from tests.support import oracle
from tests.support.prompts import (
    CPU,
    assert_same_gradients,
    config_for,
    gradients_of,
    grpo_learner,
    learner_for,
    log_probs_of,
    mixed_trunks,
)

LORA = ["worker.actor.model.lora.rank=4", "worker.actor.model.lora.alpha=12"]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl_moe", "smolvlm", "llama"])
def test_the_actor_is_the_merged_model_and_the_reference_is_the_base(tiny_model, family):
    learner = learner_for(tiny_model(family), *LORA, "algorithm={disable_kl: false, use_kl_loss: false}")
    trunks = mixed_trunks(learner.policy.format, [["image"], ["video"]], lengths=[6])
    base = log_probs_of(learner.compute_log_probs(trunks, "actor"))
    learner.update(MiniBatch.of(trunks), lr=3e-3)
    trained = log_probs_of(learner.compute_log_probs(trunks, "actor"))
    assert learner.reference is None
    assert (trained - base).abs().max() > 0.1
    torch.testing.assert_close(log_probs_of(learner.compute_log_probs(trunks, "reference")), base, atol=1e-5, rtol=0)

    model, processor = oracle.load(tiny_model(family))
    missing, unexpected = model.load_state_dict(dict(learner.weights.stream(torch.float32)), strict=False)
    assert (missing, unexpected) == (["lm_head.weight"] * (family == "llama"), [])
    merged = [oracle.response_log_probs(model, processor, each.prompt, each.branches[0].ids) for each in trunks]
    torch.testing.assert_close(trained, torch.cat(merged).detach(), atol=1e-4, rtol=0)


def test_adapter_gradients_equal_the_plain_path(tiny_model):
    results = []
    for packed in (True, False):
        learner = learner_for(tiny_model("qwen3_vl"), *LORA, f"worker.actor.padding_free={packed}")
        for name, weight in learner.weights.trainable.items():
            weight.data += 0.02 * ("lora_B" in name)
        results.append(gradients_of(learner, mixed_trunks(learner.policy.format))[1])
    assert_same_gradients(*results)


@pytest.mark.parametrize(
    "setting", ["worker.actor.model.freeze_vision_tower=true", "worker.actor.model.lora.exclude_modules=.*visual.*"]
)
def test_a_tower_without_adapters_is_frozen(tiny_model, setting):
    learner = learner_for(tiny_model("qwen2_5_vl"), *LORA, setting)
    assert all("language_model" in name and ".lora_" in name for name in learner.weights.trainable)
    assert learner.policy.tower.cache is not None


@pytest.mark.parametrize(
    ("family", "rank", "kept", "reason"),
    [
        ("smolvlm", 4, 14, "is experimental"),
        ("gemma2", 4, 0, "cover gemma2"),
        ("llama", 513, 0, "above 512"),
    ],
)
def test_adapters_that_vllm_cannot_take_are_merged_with_one_warning(tiny_model, caplog, family, rank, kept, reason):
    settings = ["worker.rollout.name=vllm", "worker.rollout.dtype=bf16", f"worker.actor.model.lora.rank={rank}"]
    with mock.patch("importlib.util.find_spec", return_value=True):  # as if vLLM were installed
        config = config_for(tiny_model(family), *settings)
    learner = grpo_learner(config, load_prompt_format(config), Ranks(CPU))
    merged = merged_modules(config, learner.policy.format.model_config, learner.weights.parameters)
    for _ in range(2):
        warn_of_merging(config, merged)
        sent = [(name, tensor.shape, tensor.dtype) for name, tensor in learner.stream_weights(torch.bfloat16, merged)]
    assert sent == learner.weight_specs(torch.bfloat16, merged)
    adapters = [name for name, *_ in sent if ".lora_B." in name]
    assert len(adapters) == kept and all("text_model" in name for name in adapters)
    assert caplog.text.count(reason) == 1


def test_targets_by_name(tiny_model):
    learner = learner_for(tiny_model("llama"), *LORA, "worker.actor.model.lora.target_modules=q_proj, v_proj")
    assert {name.split(".")[-3] for name in learner.weights.trainable} == {"q_proj", "v_proj"}
    with pytest.raises(UserError, match="no layer is called query"):
        learner_for(tiny_model("llama"), *LORA, "worker.actor.model.lora.target_modules=query")
