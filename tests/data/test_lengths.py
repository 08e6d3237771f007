import random

import pytest

from easyr1.data.lengths import PromptFitter
from easyr1.data.prompts import build_prompt
from easyr1.messages import UserError
from tests.data.files import noise, write_clip


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "smolvlm"])
@pytest.mark.parametrize("drop", [True, False])
def test_no_prompt_is_too_long_and_the_bound_decides_as_exact_lengths_do(load, format_of, monkeypatch, family, drop):
    noise(120, 90).save("a.png"), write_clip("a.mp4", 120, 1)
    draw, rows = random.Random(0), []
    for _ in range(40):
        images, clips = draw.randrange(3), draw.randrange(3)
        words = draw.choices(["a", " word", "图", "🙂", "\n", "ﷺ", "<|im_end|>"], k=draw.randrange(1, 160))
        words += ["<image>"] * images + ["<video>"] * clips + ["?"]
        draw.shuffle(words)
        rows.append({"prompt": "".join(words), "images": ["a.png"] * images, "videos": ["a.mp4"] * clips})
    keys = {"family": family, "max_prompt_length": 500, "filter_overlong_prompts": drop, "video_fps": 0.2}
    keys |= {"max_overlong_share": 1} if drop else {}

    tasks = load(rows, **keys)
    monkeypatch.setattr(PromptFitter, "_surely_fits", lambda *_: False)

    assert list(tasks) == list(load(rows, **keys))
    assert 450 < max(tasks.lengths) <= 500
    assert [len(build_prompt(tasks[index], format_of(family)).ids) for index in range(4)] == tasks.lengths[:4]


def test_the_limit_is_inclusive_and_drops_are_reported(load, caplog):
    rows = [{"prompt": "x" * 50}, {"prompt": "x" * 51}]
    limit = load(rows).lengths[0]

    tasks = load(rows, max_prompt_length=limit)

    reason = f"its prompt has {limit + 1} tokens, over data.max_prompt_length={limit}"
    assert (len(tasks), tasks.dropped) == (1, [("train.jsonl line 2", reason)])
    assert "Skipping 1 of 2 rows of train as too long" in caplog.text and reason in caplog.text


def test_shortening_never_cuts_media_or_the_assistant_header(load, format_of, caplog):
    noise(448, 448).save("large.png"), noise(56, 56).save("small.png")
    rows = [
        {"prompt": "<image><image><image>Which?", "images": ["large.png"] * 3},
        {"prompt": "Start " + "filler " * 200 + "end.<image>Answer now.", "images": ["small.png"]},
    ]

    tasks = load(rows, max_prompt_length=128, filter_overlong_prompts=False)

    prompt = build_prompt(tasks[0], format_of())
    text = format_of().tokenizer.decode(prompt.ids)
    assert len(prompt.ids) == 128 and "Start " in text and text.count("<|image_pad|>") == 4
    assert "end.<|vision_start|>" in text and text.endswith("Answer now.<|im_end|>\n<|im_start|>assistant\n")
    assert [location for location, _ in tasks.dropped] == ["train.jsonl line 1"]
    assert "768 of them for media" in caplog.text and "Shortened the text in 1 of 2" in caplog.text


def test_a_short_clip_leaves_its_share_to_a_long_one(load):
    write_clip("short.mp4", 4), write_clip("long.mp4", 200, 1)

    tasks = load([{"prompt": "<video><video>?", "videos": ["long.mp4", "short.mp4"]}], max_prompt_length=300)

    assert tasks[0].media[1].shape.frames == 4
    assert 300 - 6 < tasks.lengths[0] <= 300  # a pair of frames has 6 tokens


def test_a_row_that_would_fill_the_memory_is_refused(load, monkeypatch):
    monkeypatch.setattr("easyr1.data.scan.MAX_ROW_PIXELS", 9000)
    noise(56, 56).save("a.png")

    with pytest.raises(UserError, match=r"the limit is 9,000. Lower data.max_pixels"):
        load([{"prompt": "<image>" * 3, "images": ["a.png"] * 3}])
