"""The packed forward against plain transformers."""

from functools import cache

import pytest
import torch

from easyr1.engines.registry import load_prompt_format
from easyr1.messages import PromptError
from tests.support import oracle
from tests.support.prompts import (
    assert_same_gradients,
    config_for,
    gradients_of,
    learner_for,
    log_probs_of,
    mixed_trunks,
)
from tests.support.tiny_models import TEXT_FAMILIES, VISION_FAMILIES

FREEZE = "worker.actor.model.freeze_vision_tower=true"
TOWER = ("model.visual.", "model.vision_model.", "model.connector.", "model.vision_tower.", "model.multi_modal_")


@cache
def expected(folder):
    prompt_format = load_prompt_format(config_for(folder))
    trunks = mixed_trunks(prompt_format)
    return trunks, *oracle.policy_gradient(folder, trunks, temperature=0.7)


def check(folder, *overrides):
    trunks, log_probs, gradients = expected(folder)
    if FREEZE in overrides:
        gradients = {name: each for name, each in gradients.items() if not name.startswith(TOWER)}
    learner = learner_for(folder, "worker.rollout.temperature=0.7", *overrides)
    ours = gradients_of(learner, trunks)
    torch.testing.assert_close(ours[0], log_probs, atol=1e-4, rtol=0)
    assert_same_gradients(ours[1], gradients)
    torch.testing.assert_close(log_probs_of(learner.compute_log_probs(trunks, "actor")), log_probs, atol=1e-4, rtol=0)
    return learner


@pytest.mark.parametrize("budget", [1, 150, 10_000])
@pytest.mark.parametrize("tower", [[], [FREEZE]], ids=["trainable", "frozen"])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_vision_models_equal_transformers(tiny_model, family, tower, budget):
    assert check(tiny_model(family), *tower, f"worker.actor.max_tokens_per_pack={budget}").policy.tower


@pytest.mark.parametrize("budget", [1, 80, 10_000])
@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_text_models_equal_transformers(tiny_model, family, budget):
    assert check(tiny_model(family), f"worker.actor.max_tokens_per_pack={budget}").policy.tower


def test_without_checkpointing(tiny_model):
    check(tiny_model("qwen3_vl"), "worker.actor.model.enable_gradient_checkpointing=false")


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "smolvlm", "llama"])
def test_the_plain_path_equals_transformers(tiny_model, family):
    assert check(tiny_model(family), "worker.actor.padding_free=false").policy.tower is None


@pytest.mark.parametrize("overrides", [["gemma2"], ["llava"], ["llava", FREEZE]])
def test_a_model_without_an_adapter_takes_the_plain_path(tiny_model, overrides):
    assert check(tiny_model(overrides[0]), *overrides[1:]).policy.tower is None


def test_dropout_is_off(tiny_model):
    dropout = "worker.actor.model.override_config.attention_dropout=0.5"
    check(tiny_model("llama"), dropout)
    check(tiny_model("llama"), dropout, "worker.actor.padding_free=false")


def test_a_row_does_not_depend_on_its_neighbours(tiny_model):
    learner = learner_for(tiny_model("qwen2_5_vl"))
    trunks = mixed_trunks(learner.policy.format, [["image"], ["image"] * 3, ["image"] * 2, []])
    together = learner.compute_log_probs(trunks, "actor")
    alone = [scores for trunk in trunks for scores in learner.compute_log_probs([trunk], "actor")]
    torch.testing.assert_close(log_probs_of(together), log_probs_of(alone), atol=1e-5, rtol=0)


def count_work(learner):
    """Lists of the patches in each pass of the tower, and of the tokens in each pass of the first layer."""
    body, patches, tokens = learner.policy.model.model, [], []
    body.visual.register_forward_pre_hook(lambda _, args: patches.append(len(args[0])))
    body.language_model.layers[0].register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[:2].numel()))
    return patches, tokens


def test_a_group_runs_its_prompt_and_its_image_once(tiny_model):
    settings = (tiny_model("qwen2_5_vl"), "worker.actor.model.enable_gradient_checkpointing=false")
    work = {}
    for packed in (True, False):
        learner = learner_for(*settings, f"worker.actor.padding_free={packed}")
        [trunk] = mixed_trunks(learner.policy.format, [["image"]], lengths=[5] * 8)
        work[packed] = count_work(learner)
        gradients_of(learner, [trunk])
    size, prompt = trunk.prompt.media[0].shape.size, len(trunk.prompt.ids)
    patches = size.width * size.height // 14**2
    assert work[True] == ([patches], [prompt + 8 * 4])
    assert work[False] == ([8 * patches], [8 * (prompt + 5)])


def test_a_frozen_tower_runs_once_for_every_pass_and_model(tiny_model):
    kl_in_reward = "algorithm={disable_kl: false, use_kl_loss: false}"
    learner = learner_for(tiny_model("qwen2_5_vl"), FREEZE, kl_in_reward, "worker.actor.max_tokens_per_pack=1")
    trunks = mixed_trunks(learner.policy.format, [["image"], ["video", "image"]])
    passes, _ = count_work(learner)
    learner.reference.model.model.visual.register_forward_pre_hook(lambda *_: passes.append("reference"))
    for _ in range(2):
        learner.compute_log_probs(trunks, "reference")
        learner.compute_log_probs(trunks, "actor")
        gradients_of(learner, trunks)
    assert len(passes) == 3


def test_the_feature_cache_is_bounded_and_changes_nothing(tiny_model):
    results = []
    for gigabytes in (0, 2e-5, 1):
        learner = learner_for(tiny_model("qwen2_5_vl"), FREEZE, f"worker.actor.model.vision_cache_gb={gigabytes}")
        trunks = mixed_trunks(learner.policy.format)
        learner.compute_log_probs(trunks[::2], "actor")
        results.append(log_probs_of(learner.compute_log_probs(trunks, "actor")))
        assert learner.policy.tower.cache.bytes <= gigabytes * 2**30
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])


def test_features_are_never_cut_or_padded(tiny_model):
    learner = learner_for(tiny_model("smolvlm"))
    learner.policy.format.processor.image_seq_len = 5  # the tower gives 4 per tile
    [trunk] = mixed_trunks(learner.policy.format, [["image"]])
    with pytest.raises(PromptError, match=r"features for \d+ placeholders") as caught:
        learner.compute_log_probs([trunk], "actor")
    assert caught.value.digests == {trunk.prompt.media[0].digest}


def test_a_pack_without_media_gives_the_tower_zero_gradients(tiny_model):
    learner = learner_for(tiny_model("qwen3_vl"))
    _, gradients = gradients_of(learner, mixed_trunks(learner.policy.format, [[]]))
    assert all(each.any() != name.startswith(TOWER) for name, each in gradients.items())
    assert all(each.isfinite().all() for each in gradients.values())
