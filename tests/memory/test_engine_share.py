"""What vLLM needs inside its share of a GPU to start Qwen3.5."""

import pytest

from easyr1.config.load import build_config
from easyr1.engines.registry import load_prompt_format
from easyr1.memory.activations import Longest
from easyr1.memory.cards import GB
from easyr1.memory.estimate import Estimate
from easyr1.memory.model_size import size_up
from tests.support.runs import ROOT

# Qwen3.5-9B's layers. vLLM splits them into four groups of eight, and pads a layer's page to a recurrent state's size.
LAYERS = {"num_hidden_layers": 32, "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8}
LAYERS |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
LAYERS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
BLOCK_BYTES = 8 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)  # an fp32 state, and the convolution's last three tokens in bf16


@pytest.fixture(scope="module")
def cache_bytes(tiny_model):
    def config_with(*overrides):
        given = [f"worker.actor.model.model_path={tiny_model('qwen3_5')}", "worker.rollout.name=vllm", *overrides]
        config = build_config(
            ROOT / "examples/qwen3_5_9b_geometry3k.yaml", ["trainer.device=cuda", *given], check_hardware=False
        )
        config.worker.actor.model.override_config = {"text_config": LAYERS}
        config.data.chat_template_kwargs = {}
        return config

    size = size_up(config_with(), load_prompt_format(config_with()))
    return lambda *given: Estimate(config_with(*given), size, Longest(2048, 0), 80 * GB).engine_start().parts["cache"]


@pytest.mark.parametrize(
    ("settings", "blocks"), [([], 400), (["worker.rollout.engine_kwargs.max_num_seqs=1024"], 1024)]
)
def test_the_cache_has_a_block_for_each_sequence(cache_bytes, settings, blocks):
    assert blocks * BLOCK_BYTES <= cache_bytes(*settings) < 1.05 * blocks * BLOCK_BYTES


def test_an_eager_engine_starts_with_room_for_one_sequence(cache_bytes):
    assert cache_bytes("worker.rollout.enforce_eager=true") < 16 * BLOCK_BYTES
