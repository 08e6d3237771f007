import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from easyr1.data import prompts
from easyr1.data.blobs import Blob
from easyr1.data.images import thumbnail
from easyr1.data.prompts import RowError, build_prompt
from easyr1.records import LocalPixels
from tests.data.files import frame_numbers, noise, write_clip


@pytest.fixture
def mixed_rows():
    Path("media").mkdir()
    for seed, size in enumerate([(84, 56), (56, 112), (150, 70)]):
        noise(*size, seed).save(f"media/{seed}.png")
    write_clip("media/clip.mp4", 20)
    return [
        {"prompt": "Only text.", "images": None, "videos": None},
        {"prompt": "<image>One?", "images": ["media/0.png"], "videos": []},
        {"prompt": "<image> or <image><image>?", "images": ["media/2.png", "media/0.png", "media/1.png"]},
        {"prompt": "<video>What moves?", "images": [], "videos": ["media/clip.mp4"]},
        {"prompt": "In <video>, is <image> seen?", "images": "media/1.png", "videos": "media/clip.mp4"},
    ]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "smolvlm"])
def test_every_medium_of_a_mixed_table_is_seen_and_measured_from_its_header(load, format_of, mixed_rows, family):
    tasks = load(mixed_rows, family=family)
    built = [build_prompt(pickle.loads(pickle.dumps(task)), format_of(family)) for task in tasks]

    assert [[(medium.shape.kind, medium.original_size) for medium in prompt.media] for prompt in built] == [
        [],
        [("image", (84, 56))],
        [("image", (150, 70)), ("image", (84, 56)), ("image", (56, 112))],
        [("video", (96, 64))],
        [("video", (96, 64)), ("image", (56, 112))],
    ]
    assert [len(prompt.ids) for prompt in built] == tasks.lengths


def test_ids_and_pixels_equal_the_processors_own(load, format_of, mixed_rows):
    prompt_format, task = format_of(), load(mixed_rows)[2]
    prompt = build_prompt(task, prompt_format)

    text = prompt_format.processor.apply_chat_template(task.messages, add_generation_prompt=True)
    expected = prompt_format.processor(text=[text], images=[Image.open(f"media/{name}.png") for name in (2, 0, 1)])
    assert prompt.ids.tolist() == list(expected["input_ids"][0])
    difference = np.abs(prompt_format.model_inputs(prompt)["pixel_values"].numpy() - expected["pixel_values"].numpy())
    assert difference.max() < 0.05  # Pillow and torchvision round a bicubic resize differently


def test_a_medium_is_decoded_resized_and_stored_once(load, format_of, monkeypatch):
    noise(1000, 1000).save("big.jpg")
    task = load([{"prompt": "<image><image>", "images": ["big.jpg"] * 2}], max_pixels=50176, resize_size=600)[0]
    resizes, stored, resize = [], [], Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda *args: resizes.append(args[1]) or resize(*args))

    prompt = build_prompt(task, format_of(), lambda array: stored.append(array) or LocalPixels(array))

    assert resizes == [(224, 224)]
    assert [(array.shape, array.dtype, array.flags.writeable) for array in stored] == [((1, 224, 224, 3), "u1", False)]
    assert [(medium.original_size, medium.shape.size) for medium in prompt.media] == [((1000, 1000), (224, 224))] * 2


def test_digests_follow_pixels_and_timing_but_not_names(load, format_of, mixed_rows):
    shutil.copy("media/0.png", "copy.png")
    noise(84, 56, seed=9).save("other.png")
    rows = [{"prompt": "<image>", "images": [name]} for name in ("media/0.png", "copy.png", "other.png")]
    rows += [{"prompt": "<video>", "videos": [["copy.png"] * 2], "video_fps": fps} for fps in (1, 2)]

    digests = [build_prompt(task, format_of()).media[0].digest for task in load(rows)]

    assert digests[0] == digests[1] and len(set(digests)) == 4


def test_threads_build_the_same_prompts(load, format_of, mixed_rows):
    def summary(task):
        prompt = build_prompt(task, format_of())
        return prompt.ids.tolist(), [medium.digest for medium in prompt.media]

    tasks = list(load(mixed_rows))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(summary, tasks * 6)) == [summary(task) for task in tasks] * 6


def test_a_vanished_folder_names_the_row_and_the_file(load, format_of, mixed_rows):
    tasks = load(mixed_rows)
    shutil.rmtree("media")

    with pytest.raises(RowError, match=r"train.jsonl line 2: cannot read .*media/0.png: No such file"):
        build_prompt(tasks[1], format_of())
    with pytest.raises(RowError, match=r"train.jsonl line 4: cannot read .*media/clip.mp4"):
        build_prompt(tasks[3], format_of())
    assert thumbnail(tasks[1].media[0]) == []


def test_a_passing_failure_is_retried(load, format_of, mixed_rows, monkeypatch):
    task, failures, really_open = load(mixed_rows)[1], [OSError("Stale file handle")] * 2, Blob.open

    def flaky(blob):
        if failures:
            raise failures.pop()
        return really_open(blob)

    monkeypatch.setattr(Blob, "open", flaky)
    assert np.array_equal(build_prompt(task, format_of()).media[0].pixels.get()[0], noise(84, 56))


def test_a_read_that_never_returns_meets_the_deadline(load, format_of, mixed_rows, monkeypatch):
    task, mount = load(mixed_rows)[1], threading.Event()
    monkeypatch.setattr(Blob, "open", lambda blob: mount.wait())
    monkeypatch.setattr(prompts, "DEADLINE_SECONDS", 0.05)
    monkeypatch.setattr(prompts, "DEADLINE_SECONDS_PER_FRAME", 0)

    with pytest.raises(RowError, match=r"line 2: .*0.png: it was not decoded within"):
        build_prompt(task, format_of())
    mount.set()


def test_an_image_that_is_cut_or_replaced_is_an_error_and_never_half_used(load, format_of, mixed_rows):
    task, path = load(mixed_rows)[1], Path("media/0.png")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(RowError, match="truncated"):
        build_prompt(task, format_of())
    noise(60, 60).save(path)
    with pytest.raises(RowError, match="size has changed"):
        build_prompt(task, format_of())


def test_thumbnails_keep_the_aspect_and_span_the_clip(load, mixed_rows):
    clip, image = load(mixed_rows, video_fps=10)[4].media

    assert [picture.size for picture in thumbnail(image, max_side=32)] == [(16, 32)]
    assert frame_numbers(np.stack(thumbnail(clip, max_frames=3))) == [0, 10, 19]
