import os
import threading
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile

from easyr1.config.schema import DataConfig
from easyr1.data.blobs import Blob
from easyr1.data.geometry import limit_size, plan_medium
from easyr1.data.headers import Header
from easyr1.data.images import read_image, read_size
from easyr1.data.media_cells import MediaEntry
from easyr1.messages import UserError
from easyr1.records import Size
from tests.data.files import noise, png, write_clip, write_jsonl

STORED = {  # how a camera stores an upright picture under each EXIF orientation
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff", "a.avif"])
def test_exif_orientation(name):
    upright = np.zeros((32, 64, 3), np.uint8)
    upright[:16, :16] = 255
    for orientation, store in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(store(upright)).save(name, exif=exif)

        assert read_size(Blob(name)) == (64, 32)
        assert np.array_equal(np.asarray(read_image(Blob(name))) > 127, upright > 127)


def palette(transparency=None):
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    image.info = {} if transparency is None else {"transparency": transparency}
    return image


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "a.png", (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 51)), "a.png", (255, 204, 204)),
        (Image.new("LA", (4, 4), (0, 0)), "a.png", (255, 255, 255)),
        (palette(), "a.png", (10, 200, 30)),
        (palette(transparency=1), "a.gif", (255, 255, 255)),
        (Image.new("1", (4, 4), 1), "a.png", (255, 255, 255)),
        (Image.new("I;16", (4, 4), 100 * 257), "a.png", (100, 100, 100)),
        (Image.new("I;16B", (4, 4), 100 * 257), "a.tiff", (100, 100, 100)),
        (Image.new("I", (4, 4), 100 * 257), "a.tiff", (100, 100, 100)),
        (Image.new("F", (4, 4), 0.2), "a.tiff", (51, 51, 51)),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "a.jpg", (0, 255, 255)),
    ],
)
def test_colour_modes(image, name, colour):
    image.save(name)

    assert read_image(Blob(name)).getpixel((1, 1)) == colour


@pytest.mark.parametrize(
    ("size", "limits", "expected"),
    [
        ((400, 300), (None, 262144, 4194304), (591, 443)),
        ((1000, 1000), (None, None, 50176), (224, 224)),
        ((640, 480), (None, None, None), (640, 480)),
        ((1920, 1080), (336, 3136, 1048576), (597, 336)),
        ((50, 100), (336, None, None), (336, 672)),
        ((100, 400), (200, None, 40000), (100, 400)),
    ],
)
def test_resize_size_then_pixel_limits(size, limits, expected):
    assert limit_size(Size(*size), *limits) == expected


def test_resize_size_reaches_images_and_frames(load):
    noise(300, 200).save("a.png")
    write_clip("a.mp4", 4)

    task = load([{"prompt": "<image><video>", "images": "a.png", "videos": "a.mp4"}], resize_size=112)[0]

    assert [ref.shape.size for ref in task.media] == [(168, 112), (168, 112)]


@pytest.mark.parametrize(
    ("seconds", "min_pixels", "cap"), [(10, 3136, 602112), (384, 3136, 235200), (384, 262144, 275251)]
)
def test_frames_keep_the_pixel_caps_of_qwen_vl_utils(format_of, seconds, min_pixels, cap):
    header = Header(Blob("a.mp4"), "", Size(1920, 1080), seconds * 30, 30.0)
    config, text_model = DataConfig(min_pixels=min_pixels), format_of("llama")  # which does no rounding of its own

    size = plan_medium(MediaEntry("video", ("a.mp4",)), [header], True, config, text_model).ref.shape.size

    assert 0.99 * cap < size.width * size.height <= cap


def test_lengths_of_2000_rows_come_from_headers(load, monkeypatch):
    small, large = png(noise(56, 56)), png(Image.new("RGB", (448, 448)))
    for index in range(2000):
        Path(f"{index}.png").write_bytes(large if index % 100 == 0 else small)
    decoded = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", decoded.append)

    tasks = load([{"prompt": "<image>?", "images": [f"{index}.png"]} for index in range(2000)], max_prompt_length=200)

    assert (len(tasks), len(tasks.dropped), decoded) == (1980, 20, [])


def test_a_restart_opens_only_the_media_that_changed(load, monkeypatch):
    rows = [{"prompt": "<image><image>", "images": ["a.bmp", "b.bmp"]}]
    noise(56, 84).save("a.bmp"), noise(56, 84).save("b.bmp")
    before, opened, really_open = load(rows), [], Blob.open
    monkeypatch.setattr(Blob, "open", lambda blob: opened.append(Path(blob.path).name) or really_open(blob))

    assert load(rows)[0] == before[0] and opened == []

    old = os.stat("b.bmp")
    noise(84, 56).save("b.bmp")  # as many bytes as before
    os.utime("b.bmp", ns=(old.st_atime_ns, old.st_mtime_ns))
    after = load(rows)
    assert (set(opened), after[0].media[1].original_size) == ({"b.bmp"}, (84, 56))
    assert after.fingerprint != before.fingerprint


def test_reading_in_threads_gives_the_same_tasks(load, monkeypatch):
    for index in range(30):
        noise(56 + index, 56).save(f"{index}.png")
    rows = [{"prompt": "<image>", "images": f"{index}.png"} for index in range(30)]
    expected, threads, really_open = list(load(rows, filter_overlong_prompts_workers=1)), set(), Blob.open
    monkeypatch.setenv("EASYR1_CACHE", "another")
    monkeypatch.setattr(Blob, "open", lambda blob: threads.add(threading.get_ident()) or really_open(blob))

    assert list(load(rows, filter_overlong_prompts_workers=3)) == expected
    assert 0 < len(threads - {threading.get_ident()}) <= 3


def test_a_damaged_or_unwritable_cache_only_costs_time(load, monkeypatch, caplog):
    noise(56, 56).save("a.png")
    rows = [{"prompt": "<image>", "images": ["a.png"]}]
    expected = load(rows)[0]
    (file,) = Path(os.environ["EASYR1_CACHE"]).rglob("*.json")
    file.write_text('{"cut')
    assert load(rows)[0] == expected

    monkeypatch.setenv("EASYR1_CACHE", "a.png")
    assert load(rows)[0] == expected and "Set EASYR1_CACHE" in caplog.text


def test_where_relative_paths_start(load):
    table = write_jsonl(Path("set/rows.jsonl"), [{"prompt": "<image>", "images": "a.png", "answer": ""}])
    Path("pictures").mkdir()
    noise(56, 56).save("set/a.png")
    assert load(table)[0].media[0].source.path == str(Path("set/a.png").absolute())
    noise(84, 84).save("a.png")
    with pytest.raises(UserError, match="which differ"):
        load(table)
    Path("set/a.png").unlink()
    assert load(table)[0].media[0].original_size == (84, 84)
    with pytest.raises(UserError, match=r"a.png is not in .*pictures. Check data.image_dir"):
        load(table, image_dir="pictures")
    noise(112, 112).save("pictures/a.png")
    assert load(table, image_dir="pictures")[0].media[0].original_size == (112, 112)


def test_any_legal_file_name(load):
    names = ["a b.png", "图 (1).png", "[1]", "-i", "a:b%03d#?*.png", "new\nline", " x ", "b\\c", "caf\udce9", "data:1"]
    clip = write_clip(Path("clip.mp4"), 4).read_bytes()
    for kind, data in (("image", png(noise(96, 64))), ("video", clip)):
        for name in names:
            Path(name).write_bytes(data)

        tasks = load([{"prompt": f"<{kind}>", f"{kind}s": [name]} for name in names])

        assert [Path(task.media[0].source.path).name for task in tasks] == names


def test_paths_written_on_windows_or_macos(load):
    Path("set").mkdir()
    noise(56, 56).save("set/café.png")
    paths = ["set\\café.png", unicodedata.normalize("NFD", "set/café.png"), f"file://{Path.cwd()}/set/café.png"]

    assert len({task.media for task in load([{"prompt": "<image>", "images": path} for path in paths])}) == 1


def test_images_that_are_refused_at_load(load):
    Image.new("1", (9000, 9000)).save("huge.png")
    noise(8, 8).save("script.eps")
    noise(600, 2).save("thread.png")
    os.mkfifo("pipe.png")
    reasons = {
        "huge.png": "9000x9000, and the limit is 80,000,000 pixels",
        "script.eps": "not an image in a format",
        "thread.png": "too narrow",
        "pipe.png": "is not a file",
        "https://example.invalid/a.png": "is a URL, and those are not fetched",
    }

    with pytest.raises(UserError) as raised:
        load([{"prompt": "<image>", "images": [name]} for name in reasons])

    for line, reason in enumerate(reasons.values(), 1):
        assert any(f"line {line}: " in text and reason in text for text in str(raised.value).splitlines())
