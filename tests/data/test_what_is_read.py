"""A run reads the files, rows and media that were meant, and says which."""

import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from easyr1.data.blobs import Blob
from easyr1.data.images import read_image
from easyr1.data.prompts import build_prompt
from easyr1.data.splits import default_split, split_of
from easyr1.messages import UserError
from tests.data.files import frame_numbers, noise, numbered_frame, png, write_clip, write_jsonl


def tables(*names):
    for name in names:
        write_jsonl(Path("set", f"{name}.jsonl"), [{"prompt": f"{name} {row}", "answer": "a"} for row in range(2)])


def names_in(tasks):
    return sorted({task.columns["prompt"].split()[0] for task in tasks})


def warnings(caplog):
    return "\n".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")


@pytest.fixture
def prompt_of(load, format_of):
    def prompt(row, family="qwen2_5_vl", **keys):
        return build_prompt(load([row], family=family, **keys)[0], format_of(family))

    return prompt


@pytest.mark.parametrize(
    ("files", "train", "validation", "left_out"),
    [
        (["train", "test"], ["train"], ["test"], []),
        (["train", "dev", "test"], ["train"], ["dev"], ["test"]),
        (["algebra", "code_eval", "geometry"], ["algebra", "geometry"], ["code_eval"], []),
        (["algebra", "physics_train", "val"], ["physics_train"], ["val"], ["algebra"]),
        (["train/code_eval", "test/code_train"], ["train/code_eval"], ["test/code_train"], []),
    ],
)
def test_one_folder_for_training_and_validation(load_all, caplog, files, train, validation, left_out):
    tables(*files)
    datasets = load_all(train_files=["set"], val_files=["set"])
    assert (names_in(datasets.train), names_in(datasets.validation["set"])) == (train, validation)
    assert all(f"set/{name}.jsonl" in datasets.train.describe() for name in train)
    assert [name for name in files if f"set/{name}.jsonl" in warnings(caplog)] == left_out


@pytest.mark.parametrize(
    ("path", "split"),
    [
        ("data/train-00000-of-00002.parquet", "train"),
        ("code_eval/train.jsonl", "train"),
        ("code_eval_train.jsonl.gz", "train"),
        ("eval/train_questions.jsonl", "test"),
        ("testmini-00000-of-00001.parquet", "testmini"),
        ("contest.jsonl", None),
    ],
)
def test_a_file_belongs_to_one_split(path, split):
    assert split_of(Path(path)) == split


def test_a_hub_datasets_default_split():
    assert [default_split("set", names, True) for names in (["train", "test"], ["test", "dev"])] == ["test", "dev"]
    assert default_split("set", ["train", "test"], False) == "train"
    with pytest.raises(UserError, match="no split to validate on"):
        default_split("set", ["train"], True)


def test_a_lone_test_split_is_trained_on_only_by_name(load):
    tables("test")
    with pytest.raises(UserError, match="add @test"):
        load("set")
    assert len(load("set@test")) == 2


@pytest.mark.parametrize(
    ("train", "validation", "warning"),
    [
        ("set/a.jsonl", "set/a.jsonl", "2 of the 2 rows of val/a are training rows too"),
        ("set/*.jsonl", "set/b.jsonl", "The first is set/b.jsonl line 1, which equals set/b.jsonl line 1"),
        ("set/a.jsonl", "copy.jsonl", "1 of the 1 rows of val/copy"),
        ("set/a.jsonl@train[:1]", "set/a.jsonl@train[1:]", ""),
    ],
)
def test_training_and_validation_never_overlap_unannounced(load_all, caplog, train, validation, warning):
    tables("a", "b")
    write_jsonl(Path("copy.jsonl"), [{"prompt": "a 1", "answer": "a", "id": 7}])
    load_all(train_files=[train], val_files=[validation])
    assert warning in warnings(caplog) and bool(warning) == bool(warnings(caplog))


def test_a_media_path_with_two_meanings(load_all, tmp_path, monkeypatch):
    for seed, name in enumerate(["train", "val"]):
        write_jsonl(tmp_path / name / "rows.jsonl", [{"prompt": "<image>", "images": ["0.png"], "answer": name}])
        noise(32, 32, seed).save(tmp_path / name / "0.png")
    monkeypatch.chdir(tmp_path / "train")
    keys = {"train_files": ["rows.jsonl"], "val_files": ["../val/rows.jsonl"], "on_bad_row": "skip"}
    with pytest.raises(UserError, match=r"train/0.png or .*val/0.png, which differ. Set data.image_dir"):
        load_all(**keys)
    noise(32, 32, 0).save(tmp_path / "val/0.png")  # a copy is no doubt
    assert len(load_all(**keys).validation["rows"]) == 1


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llama"])
@pytest.mark.parametrize("form", ["struct", "bytes", "list", "uri", "clip"])
def test_embedded_media_that_the_model_never_sees(load, form, family):
    data = png(noise(8, 8))
    cell = {
        "struct": {"bytes": data, "path": None},
        "bytes": data,
        "list": [{"bytes": data}],
        "uri": "data:image/png;base64,AAAA",
        "clip": write_clip(Path("a.mp4"), 2).read_bytes(),
    }[form]
    pq.write_table(pa.Table.from_pylist([{"prompt": "?", "answer": "a", "img": cell, "hash": b"1234"}]), "t.parquet")
    if family == "llama":  # a text model cannot be meant to see it, so it is the reward's
        assert len(load("t.parquet", family=family)) == 1
        return
    with pytest.raises(UserError, match="the column 'img' would be ignored") as raised:
        load("t.parquet", family=family)
    assert "'hash'" not in str(raised.value)


def test_stray_quotes_do_not_swallow_rows(load, caplog):
    Path("stray.tsv").write_text('prompt\tanswer\n"Open quote\t1\nrow two\t2\nrow three 5"\t3\n')
    with pytest.raises(UserError, match=r"stray\.tsv line 2: a quoted cell runs over 3 lines"):
        load("stray.tsv")
    Path("sheet.tsv").write_text('prompt\tanswer\n"two\nlines, ""quoted"""\t1\n"a\ttab"\t2\n')
    assert [task.columns["prompt"] for task in load("sheet.tsv")] == ['two\nlines, "quoted"', "a\ttab"]
    assert not warnings(caplog)
    Path("stray.csv").write_text('prompt,answer\n"Open quote,1\nrow two 5",2\n')
    assert len(load("stray.csv")) == 1 and "stray.csv line 2: a quoted cell runs over 2 lines" in warnings(caplog)


CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
WITH_CALL = {"prompt": [{"role": "user", "content": "a"}, CALL, {"role": "tool", "content": "r"}]}


def test_tool_calls_reach_the_chat_template(load, tiny_model):
    from easyr1.engines.registry import load_prompt_format
    from tests.support.prompts import config_for

    template = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}[{{ c.function.name }} "
    template += "{{ c.function.arguments.x }}]{% endfor %}{% endfor %}"
    assert (
        load_prompt_format(config_for(tiny_model("llama")), template).render(load([WITH_CALL])[0].messages) == "a[f 1]r"
    )


def test_tool_calls_are_spelled_out_for_a_template_that_drops_them(prompt_of):
    assert '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>' in prompt_of(WITH_CALL).text


@pytest.mark.parametrize(
    ("template", "text", "warns"),
    [("{{ content }}", "Q?", True), ("{{ row.content }} {{ content }}", "passage Q?", False)],
)
def test_a_column_named_content(load, caplog, template, text, warns):
    Path("p.jinja").write_text(template)
    task = load([{"prompt": "Q?", "content": "passage"}], format_prompt="p.jinja")[0]
    assert task.messages[0]["content"][0]["text"] == text and ("{{ row.content }}" in warnings(caplog)) == warns


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm"])
def test_a_video_tag_in_a_table_without_videos_is_text(prompt_of, format_of, family):
    noise(64, 64).save("a.png")
    prompt = prompt_of({"prompt": "<image>Click the <video> element", "images": ["a.png"]}, family)
    assert len(prompt.media) == 1 and "Click the <video> element" in format_of(family).tokenizer.decode(prompt.ids)


@pytest.mark.parametrize(
    "others", [[{"prompt": "<video>", "clip": "a.mp4"}], [{"prompt": "<video>"}, {"prompt": "?", "videos": []}]]
)
def test_a_video_marker_whose_clip_is_missing_is_still_an_error(load, others):
    with pytest.raises(UserError, match="line 1: its prompt has 1 <video> but"):
        load(others)


@pytest.mark.parametrize(
    ("values", "name"),
    [(np.linspace(0, 1.01, 64, dtype="f"), "a.tif"), (np.linspace(0, 4095, 64).astype("u2"), "a.png")],
)
def test_deep_pictures_are_visible(caplog, values, name):
    Image.fromarray(np.tile(values, (4, 1))).save(name)
    np.testing.assert_allclose(np.asarray(read_image(Blob(name)))[0, :, 0], np.linspace(0, 255, 64), atol=1)
    assert name in warnings(caplog)


def clip_with(path, prepare, count=4):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=10, width=96, height=64)
        prepare(stream)
        for number in range(count):
            frame = numbered_frame(number + 1)
            frame[:8] = 128  # marks the top
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_mirrored_clip(prompt_of, degrees):
    clip_with("a.mp4", lambda stream: stream.set_display_rotation(degrees, hflip=True))
    frames = prompt_of({"prompt": "<video>", "videos": "a.mp4"}).media[0].pixels.get()
    stored = np.rot90(frames[:, :, ::-1], -degrees // 90, (1, 2))  # PyAV turns first, and then mirrors
    assert frame_numbers(stored) == [1, 2, 3, 4] and abs(stored[:, :4].mean() - 128) < 5


def test_an_anamorphic_clip_gets_its_display_shape(prompt_of):
    clip_with("a.mp4", lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", Fraction(2)))
    medium = prompt_of({"prompt": "<video>", "videos": "a.mp4"}).media[0]
    assert medium.original_size == (192, 64) and frame_numbers(medium.pixels.get()) == [1, 2, 3, 4]


def test_a_matroska_file_that_was_cut_off_is_named(load, caplog):
    path = write_clip(Path("a.mkv"), 300)
    load([{"prompt": "<video>", "videos": "a.mkv"}])
    assert not warnings(caplog)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    load([{"prompt": "<video>", "videos": "a.mkv"}])
    assert "a.mkv ends before its header says" in warnings(caplog)


def test_a_last_frame_that_comes_late(prompt_of):
    write_clip("a.mp4", 8, milliseconds=[*range(0, 700, 100), 60_000])
    medium = prompt_of({"prompt": "<video>", "videos": "a.mp4"}).media[0]
    assert medium.shape.duration == pytest.approx(60, abs=0.2)
    assert medium.shape.timestamps[-1] == pytest.approx(60) and frame_numbers(medium.pixels.get())[-1] == 7


@pytest.mark.parametrize("fps", [2, 0.3])
def test_b_frames_in_an_avi(prompt_of, caplog, fps):
    write_clip("a.avi", 200, gop=30)
    medium = prompt_of({"prompt": "<video>", "videos": "a.avi"}, video_fps=fps).media[0]
    assert frame_numbers(medium.pixels.get()) == np.linspace(0, 199, int(20 * fps)).round().tolist()
    assert not warnings(caplog)


@pytest.mark.parametrize(
    "fields", [{"nframes": 6}, {"max_frames": 5}, {"fps": 0.25, "min_frames": 5}, {"nframes": None}]
)
def test_a_clips_own_frame_settings_are_qwen_vl_utils(load, caplog, fields):
    from qwen_vl_utils.vision_process import smart_nframes

    write_clip("a.mp4", 80)
    task = load([{"prompt": "<video>", "videos": [{"type": "video", "video": "a.mp4", **fields}]}])[0]
    assert task.media[0].shape.frames == smart_nframes({k: v for k, v in fields.items() if v}, 80, 10)
    assert not warnings(caplog)


def test_a_mediums_own_pixel_limit(load):
    write_clip("a.mp4", 8, size=(448, 448))
    noise(448, 448).save("a.png")
    row = {
        "images": [{"image": "a.png", "max_pixels": 112 * 112}],
        "videos": [{"video": "a.mp4", "max_pixels": 84 * 84}],
    }
    task = load([{"prompt": "<image><video>", **row}], min_pixels=262144)[0]
    assert [ref.shape.size for ref in task.media] == [(112, 112), (84, 84)]


@pytest.mark.parametrize("as_text", [False, True])
def test_verls_rows(load_all, caplog, as_text):
    truth = {"style": "rule", "ground_truth": "7"}
    row = {"prompt": [{"role": "user", "content": "?"}], "reward_model": json.dumps(truth) if as_text else truth}
    write_jsonl(Path("verl.jsonl"), [row])
    assert load_all(train_files=["verl.jsonl"], answer_key="reward_model.ground_truth").train[0].answer == "7"
    if not as_text:
        with pytest.raises(UserError, match=r"Did you mean 'reward_model\.ground_truth'"):
            load_all(train_files=["verl.jsonl"])
        load_all(train_files=["verl.jsonl"], answer_key="reward_model")
        assert "set data.answer_key=reward_model.ground_truth" in warnings(caplog)


def test_prompts_past_the_models_positions(load, caplog):
    load([{"prompt": "short"}], max_prompt_length=20_000)
    assert not warnings(caplog)
    load([{"prompt": "short"}, {"prompt": "x" * 9000}], max_prompt_length=20_000)
    assert "the first in train.jsonl line 2" in caplog.text and "max_position_embeddings of 8,192" in caplog.text
