"""What vLLM is given. These need no vLLM: `tests/vllm/` runs the real one."""

from unittest import mock

import numpy as np
import pytest

from easyr1.config.engine_kwargs import refused_engine_kwargs
from easyr1.engines.registry import load_prompt_format
from easyr1.engines.vllm.prompts import vllm_prompt
from easyr1.engines.vllm.startup import engine_arguments
from tests.support.prompts import config_for, prompt_with


@pytest.mark.parametrize(("family", "load_format"), [("qwen2_5_vl", "dummy"), ("llava", "auto")])
def test_only_a_listed_family_starts_with_dummy_weights(tiny_model, family, load_format):
    config = config_for(tiny_model(family))
    assert engine_arguments(config, load_prompt_format(config))["load_format"] == load_format


@pytest.mark.parametrize(
    ("family", "kinds", "counts"),
    [
        ("qwen3_vl", ["video", "image"], {"video": 1, "image": 1}),
        ("smolvlm", ["video", "image"], {"image": 7}),  # six frames and the image
        ("llava", ["image", "image"], {"image": 2}),
    ],
)
def test_each_placeholder_has_its_medium(tiny_model, family, kinds, counts):
    prompt_format = load_prompt_format(config_for(tiny_model(family)))
    fields = vllm_prompt(prompt_format, prompt_with(prompt_format, kinds, np.random.default_rng(0)))
    assert {kind: len(media) for kind, media in fields["multi_modal_data"].items()} == counts
    text = prompt_format.tokenizer.decode(fields["prompt_token_ids"])
    assert {kind: text.count(prompt_format.placeholders[kind]) for kind in counts} == counts


def with_engine_kwargs(config, **engine_kwargs):
    config.worker.rollout.engine_kwargs = engine_kwargs
    return config


@pytest.mark.parametrize(
    ("engine_kwargs", "message"),
    [
        ({"dtype": "half"}, "engine_kwargs.dtype: another key decides this. Remove it, and set worker.rollout.dtype."),
        ({"max_lora_rank": 8}, "set worker.actor.model.lora"),
        ({"logprobs_mode": "raw_logprobs"}, "logprobs_mode: cannot be set, since tokens must be drawn"),
        ({"max_num_seqs": "many"}, "max_num_seqs: expected a whole number above 0"),
        ({"quantization": "awq"}, "unquantized weights"),
        ({"speculative_config": "ngram"}, "expected a mapping"),
        ({"speculative_config": {"method": "mtp"}}, "speculative_config.method: set it to one of"),
        ({"speculative_config": {"method": "eagle3"}}, "speculative_config.model: is empty"),
        ({"speculative_config": {"method": "ngram", "rejection_sample_method": "synthetic"}}, "whatever the policy"),
    ],
)
def test_engine_kwargs_that_would_break_the_run_are_refused(tiny_model, engine_kwargs, message):
    [error] = refused_engine_kwargs(with_engine_kwargs(config_for(tiny_model("llama")), **engine_kwargs))
    assert message in error


def test_engine_kwargs_cannot_replace_an_argument_that_the_trainer_sets(tiny_model):
    config = config_for(tiny_model("qwen2_5_vl"), "worker.actor.model.lora.rank=12")
    config.trainer.device, config.worker.rollout.dtype = "cuda", "bf16"
    ours = engine_arguments(config, load_prompt_format(config))
    assert ours["max_lora_rank"] == 16
    del ours["max_num_seqs"]  # only a default
    assert len(list(refused_engine_kwargs(with_engine_kwargs(config, **ours)))) == len(ours)


EIGHT_GPUS = ["trainer.n_gpus_per_node=8", "data.rollout_batch_size=512", "worker.rollout.n=5"]


@pytest.mark.parametrize(
    ("settings", "responses", "largest_graph"),
    [
        ([], 400, None),  # 320 an engine, and a quarter more
        (["worker.rollout.tensor_parallel_size=2"], 800, 800),
        (["algorithm.online_filtering=true"], 800, 800),
        (["algorithm.partial_rollout={enable: true, oversampling: 3}"], 1024, 1024),
        (["data.rollout_batch_size=64"], 256, None),
        (["worker.rollout.max_num_batched_tokens=100"], 100, None),
        (["worker.rollout.engine_kwargs.max_num_seqs=1500"], 1500, 1504),
        (["worker.rollout.engine_kwargs={max_num_seqs: 640, compilation_config: {mode: 0}}"], 640, None),
    ],
)
def test_an_engine_is_sized_for_its_part_of_a_step(tiny_model, settings, responses, largest_graph):
    with mock.patch("importlib.util.find_spec", return_value=True):  # as if vLLM were installed
        config = config_for(tiny_model("llama"), "worker.rollout.name=vllm", *EIGHT_GPUS, *settings)
    arguments = engine_arguments(config, load_prompt_format(config))
    assert arguments["max_num_seqs"] == responses
    assert arguments.get("compilation_config", {}).get("max_cudagraph_capture_size") == largest_graph


def test_a_draft_model_is_really_loaded_and_survives_sleep(tiny_model):
    draft = {"method": "eagle3", "model": "draft", "num_speculative_tokens": 3}
    given = {"speculative_config": draft, "quantization": "fp8", "kv_cache_dtype": "fp8"}
    config = with_engine_kwargs(config_for(tiny_model("llama")), **given)
    arguments = engine_arguments(config, load_prompt_format(config))
    assert not list(refused_engine_kwargs(config)) and arguments.items() >= given.items()
    assert (arguments["load_format"], arguments["sleep_preserve_parameter_names"]) == ("auto", ["draft.*"])
