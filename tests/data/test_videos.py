import struct
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from easyr1.data import videos
from easyr1.data.blobs import Blob
from easyr1.data.prompts import build_prompt
from easyr1.messages import UserError
from tests.data.files import frame_numbers, numbered_frame, write_clip


@pytest.fixture
def watch(load, format_of):
    """The medium that a row with this video gets."""

    def medium(video, family="qwen2_5_vl", columns=None, **keys):
        task = load([{"prompt": "<video>?", "videos": [video], **(columns or {})}], family=family, **keys)[0]
        return build_prompt(task, format_of(family)).media[0]

    return medium


def shown(medium):
    return frame_numbers(medium.pixels.get())


@pytest.mark.parametrize(
    ("count", "rate", "fps"), [(80, 10, 1), (80, 10, 4), (3, 10, 2), (7, 25, 2), (97, 30, 2.5), (9, 1, 2)]
)
def test_frames_are_those_of_qwen_vl_utils(watch, count, rate, fps):
    import torch
    from qwen_vl_utils.vision_process import smart_nframes

    write_clip("clip.mp4", count, rate)
    expected = torch.linspace(0, count - 1, smart_nframes({"fps": fps}, count, rate)).round().tolist()

    medium = watch("clip.mp4", video_fps=fps)

    assert shown(medium) == expected
    assert medium.shape.timestamps == pytest.approx([index / rate for index in expected])
    assert medium.shape.duration == pytest.approx(count / rate)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.ts", "libx264"),
        ("a.flv", "libx264"),
        ("a.h264", "libx264"),
        ("a.webm", "libvpx"),
        ("a.avi", "mpeg4"),
        ("a.mov", "mjpeg"),
        ("a.gif", "gif"),
    ],
)
def test_seeking_finds_the_frames_of_a_plain_decode(watch, name, codec):
    write_clip(name, 500, 25, codec, gop=30)

    medium = watch(name, video_fps=0.3)

    assert shown(medium) == [0, 100, 200, 299, 399, 499]
    assert medium.shape.duration == pytest.approx(20)


def test_a_ten_minute_clip_is_thinned_evenly_and_decoded_by_seeking(load, format_of, monkeypatch, caplog):
    write_clip("long.mp4", 3000, 5, gop=5)
    task = load([{"prompt": "<video>?", "videos": "long.mp4"}], max_prompt_length=16384, min_pixels=262144)[0]
    decoded, decode = [], videos._decode
    monkeypatch.setattr(videos, "_decode", lambda *args: (decoded.append(1) or frame for frame in decode(*args)))

    prompt = build_prompt(task, format_of())

    numbers = shown(prompt.media[0])
    assert 16384 - 330 < len(prompt.ids) <= 16384  # a pair of frames has 22 x 15 tokens
    assert numbers == np.linspace(0, 2999, len(numbers)).round().tolist()
    assert len(decoded) < 600
    assert "Thinned the clips in 1 of 1 rows" in caplog.text


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_rate_clip_shows_what_is_on_screen_at_each_time(watch, name):
    milliseconds = [*range(0, 1000, 25), *range(1000, 9000, 500)]
    write_clip(name, len(milliseconds), milliseconds=milliseconds)

    medium = watch(name, video_fps=1)

    times = np.array(medium.shape.timestamps)
    assert len(times) == 8 and times[-1] > 7.5
    assert shown(medium) == (np.searchsorted(milliseconds, times * 1000 + 4, "right") - 1).tolist()


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_a_rotated_clip_is_upright(watch, degrees):
    write_clip("phone.mp4", 4, rotation=degrees)

    medium = watch("phone.mp4")

    assert medium.original_size == ((96, 64) if degrees == 180 else (64, 96))
    assert frame_numbers(np.rot90(medium.pixels.get(), -degrees // 90, (1, 2))) == [0, 1, 2, 3]


def test_the_same_frames_as_a_file_and_as_a_list(watch):
    with av.open(write_clip("clip.mp4", 8, 1)) as container:
        for number, frame in enumerate(container.decode(video=0)):
            Image.fromarray(frame.to_ndarray(format="rgb24")).save(f"{number}.png")

    from_file, from_list = watch("clip.mp4", video_fps=1), watch([f"{n}.png" for n in range(8)], video_fps=1)

    assert (from_list.shape, from_list.digest) == (from_file.shape, from_file.digest)


def test_a_frame_list_is_padded_not_subsampled_and_may_be_flat(load, watch):
    names = [f"{number}.png" for number in range(5)]
    for number, name in enumerate(names):
        Image.fromarray(numbered_frame(number, 96 + 24 * number)).save(name)

    medium = watch(names)

    assert (shown(medium), medium.shape.timestamps) == ([0, 1, 2, 3, 4, 4], (0, 0.5, 1, 1.5, 2, 2.5))
    assert shown(watch(names, family="smolvlm")) == [0, 1, 2, 3, 4]
    assert shown(watch(names, video_max_frames=2)) == [0, 4]
    assert load([{"prompt": "<video>", "videos": names}])[0].media[0].shape == medium.shape
    with pytest.raises(UserError, match=r"line 1: gone.png is not in"):
        watch([*names, "gone.png"])


def test_a_row_sets_its_own_fps(watch, load):
    write_clip("clip.mp4", 80)

    assert watch("clip.mp4", columns={"video_fps": "1"}).shape.frames == 8
    assert watch({"video": "clip.mp4", "fps": 3}, columns={"video_fps": 1}).shape.frames == 24
    assert watch("clip.mp4", columns={"video_fps": None}).shape.frames == 16
    two = load([{"prompt": "<video><video>", "videos": ["clip.mp4"] * 2, "video_fps": [1, 4]}])[0]
    assert [ref.shape.frames for ref in two.media] == [8, 32]
    with pytest.raises(UserError, match="fps is a number above 0"):
        watch("clip.mp4", columns={"video_fps": 0})
    with pytest.raises(UserError, match="video_start is not supported"):
        watch({"video": "clip.mp4", "video_start": 2})


def test_frame_and_token_limits(watch):
    write_clip("clip.mp4", 80)

    assert shown(watch("clip.mp4", video_max_frames=5)) == [0, 26, 53, 79]
    assert watch("clip.mp4", video_max_tokens=20).shape.frames == 6  # a pair of frames has 3 x 2 tokens
    with pytest.raises(UserError, match=r"6 tokens even at its fewest frames, over data.video_max_tokens=5"):
        watch("clip.mp4", video_max_tokens=5)


def test_one_frame_is_enough(watch):
    write_clip("still.mp4", 1)

    assert shown(watch("still.mp4")) == [0, 0]
    assert shown(watch("still.mp4", family="smolvlm")) == [0]


@pytest.mark.parametrize("fps", [2, 0.2])
def test_a_cut_clip_is_used_as_far_as_it_goes(load, format_of, caplog, fps):
    path = write_clip(Path("clip.mp4"), 400, mux={"movflags": "faststart"}, gop=1)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * 0.7)])
    tasks = load([{"prompt": "<video>?", "videos": "clip.mp4"}], video_fps=fps)

    prompt = build_prompt(tasks[0], format_of())

    shape = prompt.media[0].shape
    assert shown(prompt.media[0]) == [round(seconds * 10) for seconds in shape.timestamps]
    assert 15 < shape.timestamps[-1] < shape.duration < 30 and shape.frames % 2 == 0
    assert len(prompt.ids) < tasks.lengths[0]
    assert "ends before its header says" in caplog.text


def test_a_header_that_overstates_the_frame_count(watch):
    path = write_clip(Path("clip.avi"), 40, codec="mpeg4")
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(b"strh") + 40, 80)  # the stream's length
    path.write_bytes(data)

    medium = watch("clip.avi")

    assert shown(medium) == [round(seconds * 10) for seconds in medium.shape.timestamps]
    assert medium.shape.frames == 8 and shown(medium)[-1] > 30


def test_undecodable_clips_are_named_together(load):
    whole = write_clip(Path("whole.mp4"), 80).read_bytes()
    Path("no_index.mp4").write_bytes(whole[: len(whole) // 2])
    Path("empty.mp4").touch()
    Path("page.mp4").write_text("<html>Not found</html>")
    Path("list.mp4").write_text("ffconcat version 1.0\nfile whole.mp4\n")  # FFmpeg must open no other file
    names = ["no_index.mp4", "empty.mp4", "page.mp4", "list.mp4"]

    with pytest.raises(UserError) as raised:
        load([{"prompt": "<video>", "videos": [name]} for name in names])

    for line, name in enumerate(names, 1):
        assert f"line {line}: cannot read {Path(name).absolute()}" in str(raised.value)


def test_decoding_stops_at_the_deadline():
    with pytest.raises(TimeoutError):
        list(videos.read_frames(Blob(write_clip("clip.mp4", 20)), [0, 1], deadline=0))
