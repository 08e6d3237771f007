import numpy as np
import pytest
import transformers

from easyr1.engines.registry import load_prompt_format
from easyr1.messages import UserError
from easyr1.models.families import qwen_vl
from easyr1.models.families.qwen3_vl import Qwen3Format
from easyr1.models.prompt_check import require_library_agrees
from easyr1.models.prompt_format import TRANSFORMERS_VERSION
from easyr1.records import MediaRef, MediaShape, Size, Task
from tests.support.prompts import config_for
from tests.support.tiny_models import NEWER_VISION, VISION_FAMILIES


def random_task(prompt_format, kinds, rng):
    """A row with media of awkward sizes, and clips whose frames are at uneven times."""
    media = []
    for kind in kinds:
        original = Size(*(int(side) for side in rng.integers(20, 400, 2)))
        shape = MediaShape(kind, prompt_format.fit(kind, original, "video" in kinds))
        if kind == "video":
            times = np.cumsum(rng.uniform(0.05, 9, 2 * rng.integers(1, 5)))
            shape = MediaShape(kind, shape.size, (0.0, *map(float, times[:-1])), float(times[-1]))
        media.append(MediaRef(None, original, shape))
    content = [*({"type": kind} for kind in kinds), {"type": "text", "text": "What is this? <|im_end|>"}]
    return Task("train/0", "rows.jsonl line 1", [{"role": "user", "content": content}], tuple(media), "", {})


@pytest.mark.parametrize("convention", ["transformers", "paper"])
@pytest.mark.parametrize("family", [*VISION_FAMILIES, *NEWER_VISION, "llava"])
def test_every_family_agrees_with_the_installed_library(tiny_model, family, convention):
    prompt_format, rng = load_prompt_format(config_for(tiny_model(family))), np.random.default_rng(0)
    prompt_format.position_convention = convention
    kinds = list(prompt_format.placeholders)
    for mix in (["image"], kinds[::-1] * 2, kinds[-1:]):
        task = random_task(prompt_format, mix, rng)
        for kind in set(mix):
            require_library_agrees(prompt_format, task, kind)
    assert prompt_format.position_convention == convention


def test_another_versions_positions_after_a_clip_are_refused(tiny_model, monkeypatch):
    prompt_format = load_prompt_format(config_for(tiny_model("qwen2_5_vl")))
    shape = MediaShape("video", Size(56, 56), (0.0, 3.0, 6.0, 9.0), 12.0)
    messages = [{"role": "user", "content": [{"type": "video"}]}]
    task = Task("train/0", "rows.jsonl line 4", messages, (MediaRef(None, shape.size, shape),), "", {})
    monkeypatch.setattr(qwen_vl, "TRANSFORMERS_VERSION", (5, 19) if TRANSFORMERS_VERSION >= (5, 27) else (5, 27))
    # "<|im_start|>user\n<|vision_start|>" is 7 tokens, and the clip 2 x 2 x 2.
    with pytest.raises(UserError, match=r"rows\.jsonl line 4: .* with its video: the positions of token 15 are"):
        require_library_agrees(prompt_format, task, "video")


def test_a_run_stops_before_its_weights_load_if_the_ids_differ(project, monkeypatch):
    monkeypatch.setattr(Qwen3Format, "drops_outer_marks", not Qwen3Format.drops_outer_marks)
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", None)
    with pytest.raises(UserError, match=r"line \d+: .* with its video: it has \d+ tokens in easyr1 and \d+ in trans"):
        project("qwen3_vl", rows=[[], ["video"]] * 2).train()
