import numpy as np
import pytest
import torch
from PIL import Image
from qwen_vl_utils import smart_resize

from easyr1.engines.registry import load_prompt_format
from easyr1.messages import UserError, quiet_libraries
from easyr1.models.prompt_format import UnusablePrompt
from easyr1.models.registry import why_no_sharing
from easyr1.models.source import load_model_config, load_pretrained
from easyr1.records import MediaShape, Size
from tests.support import oracle
from tests.support.prompts import config_for, prompt_with
from tests.support.tiny_models import VISION_FAMILIES

SIZES = [Size(20, 20), Size(591, 443), Size(1300, 90), Size(90, 200), Size(3000, 2000)]


@pytest.mark.parametrize("family", [*VISION_FAMILIES, "llava"])
def test_lengths_from_headers_equal_the_processors(tiny_model, family):
    prompt_format = load_prompt_format(config_for(tiny_model(family)))
    text = prompt_format.render([{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}])
    for size in SIZES:
        shape = MediaShape("image", prompt_format.fit("image", size, False))
        ids = prompt_format.processor(text=[text], images=[[Image.new("RGB", size)]])["input_ids"][0]
        assert prompt_format.encode(text, [shape]).tolist() == list(ids)
        assert prompt_format.media_tokens(shape) == len(ids) - len(prompt_format.tokenize(text)) + 1


def test_qwen_frames_have_the_geometry_of_qwen_vl_utils(tiny_model):
    prompt_format = load_prompt_format(config_for(tiny_model("qwen2_5_vl")))
    for size in SIZES[1:]:
        assert prompt_format.fit("video", size, True)[::-1] == smart_resize(size.height, size.width, 28)


def test_a_smolvlm_video_is_spelled_as_its_processor_spells_it(tiny_model):
    prompt_format = load_prompt_format(config_for(tiny_model("smolvlm")))
    prompt = prompt_with(prompt_format, ["video"], np.random.default_rng(0))
    [clip] = prompt.media
    options = {"video_metadata": [[oracle.metadata(clip.shape)]], "do_sample_frames": False, "do_resize": False}
    theirs = prompt_format.processor(text=[prompt.text], videos=[[clip.pixels.get()]], return_tensors="pt", **options)
    assert prompt.ids.tolist() == theirs["input_ids"][0].tolist()
    torch.testing.assert_close(prompt_format.model_inputs(prompt)["pixel_values"], theirs["pixel_values"])


def test_max_pixels_bounds_smolvlm_tiles(tiny_model):
    for limit, size in ((64 * 64, (64, 64)), (128 * 128 - 1, (64, 64)), (10**6, (128, 128))):
        prompt_format = load_prompt_format(config_for(tiny_model("smolvlm"), f"data.max_pixels={limit}"))
        assert prompt_format.fit("image", Size(50, 50), False) == size


def test_a_placeholder_in_the_users_text_is_refused(tiny_model):
    prompt_format = load_prompt_format(config_for(tiny_model("qwen2_5_vl")))
    with pytest.raises(UnusablePrompt, match="placeholders"):
        prompt_format.build(
            prompt_format.render([{"role": "user", "content": [{"type": "text", "text": "<|image_pad|>"}]}]), []
        )


def test_a_text_model_refuses_media(tiny_model):
    with pytest.raises(UnusablePrompt, match="takes no images"):
        load_prompt_format(config_for(tiny_model("llama"))).render([{"role": "user", "content": [{"type": "image"}]}])


def test_placeholders_and_unused_rows_are_banned(tiny_model):
    assert load_prompt_format(config_for(tiny_model("qwen3_vl"))).banned_ids == list(range(261, 320))


def test_sliding_windows_are_packed_and_capped_attention_is_not(tiny_model):
    model = config_for(tiny_model("gemma3_text")).worker.actor.model
    assert why_no_sharing(load_model_config(model)) is None
    model.override_config = {"attn_logit_softcapping": 30.0}
    assert "soft-caps" in why_no_sharing(load_model_config(model))


def test_override_config(tiny_model):
    model = config_for(tiny_model("qwen2_5_vl")).worker.actor.model
    model.override_config = {"rms_norm_eps": 0.5, "vision_config": {"window_size": 112}}
    config = load_model_config(model)
    assert (config.text_config.rms_norm_eps, config.vision_config.window_size) == (0.5, 112)
    model.override_config = {"rms_eps": 1}
    with pytest.raises(UserError, match=r"override_config\.rms_eps"):
        load_model_config(model)


def test_missing_weights_are_not_made_up(tiny_model):
    model = config_for(tiny_model("llama"), "worker.actor.model.override_config.mlp_bias=true").worker.actor.model
    with pytest.raises(UserError, match="random values"):
        load_pretrained(model)


def test_chat_template_kwargs_reach_the_template_or_are_refused(tiny_model, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}{{ '<think>' if enable_thinking is not false }}")
    base = [tiny_model("llama"), f"data.override_chat_template={tmp_path}/chat.jinja"]
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert load_prompt_format(config_for(*base)).render(messages) == "Hi<think>"
    without = load_prompt_format(config_for(*base, "data.chat_template_kwargs.enable_thinking=false"))
    assert without.render(messages) == "Hi"
    with pytest.raises(UserError, match=r"chat_template_kwargs\.thinking: the chat template does not use it"):
        load_prompt_format(config_for(*base, "data.chat_template_kwargs.thinking=false"))


def test_no_kernel_is_fetched_from_the_hub_unasked(tiny_model, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS")
    quiet_libraries()
    assert not load_pretrained(config_for(tiny_model("qwen3")).worker.actor.model).use_kernels
