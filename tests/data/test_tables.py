import base64
import gzip
import json
import pickle
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from easyr1.data import text_tables
from easyr1.data.prompts import build_prompt
from easyr1.messages import UserError
from tests.data.files import frame_numbers, noise, png, write_clip, write_jsonl

ROWS = [{"prompt": 'Café; "a", b\nc', "answer": "007"}, {"prompt": "NA", "answer": "1.50"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"Café; ""a"", b\nc",007\nNA,1.50\n'
SEMICOLONS = 'prompt;answer\n"Café; ""a"", b\nc";007\nNA;1.50\n'

SPELLINGS = {
    "plain.jsonl": JSONL.encode(),
    "windows.jsonl": JSONL.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank lines.JSONL": ("\n" + JSONL.replace("\n", "\n \n")).encode(),
    "powershell.jsonl": JSONL.encode("utf-16"),
    "wide.jsonl.gz": gzip.compress(JSONL.encode("utf-32"), mtime=0),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in JSONL.splitlines(keepends=True)),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "list.jsonl": json.dumps(ROWS).encode(),
    "lines.json": JSONL.encode(),
    "list.json": json.dumps(ROWS, indent=1).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "a@b [1]*.csv": CSV.encode(),
    "excel.csv": SEMICOLONS.replace("\n", "\r\n").encode("utf-8-sig"),
    "hint.csv": ("sep=;\n" + SEMICOLONS + ";\n\n").encode(),
    "capitals.csv": CSV.replace("prompt,answer", "Prompt,ANSWER ").encode(),
    "title.csv": ("Questions, May\n\n" + CSV).encode(),
    "twice.csv": CSV.replace("NA,", "prompt,answer\nNA,").encode(),
    "padded.csv": b'prompt, answer\n"Caf\xc3\xa9; ""a"", b\nc", "007"\nNA, 1.50\n',
    "unicode.tsv": 'prompt\tanswer\n"Café; ""a"", b\nc"\t007\nNA\t1.50\n'.encode("utf-16"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_table_reads_the_same_however_it_was_saved(load, name):
    Path(name).write_bytes(SPELLINGS[name])

    tasks = load(name)

    assert [task.columns for task in tasks] == ROWS
    assert tasks.fingerprint == load(ROWS).fingerprint


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"prompt": "a", "answer"\n' + JSONL.encode(), "a.jsonl line 1: it is not JSON"),
        ("a.jsonl", JSONL.encode() + b'\n{"prompt": "cu', "a.jsonl line 4: it is not JSON"),
        ("a.jsonl", JSONL.encode() + b"[1]", "line 3: a row is an object"),
        ("a.jsonl", JSONL.encode("cp1252"), "line 1: it is not UTF-8"),
        ("a.jsonl", b"\n", "a.jsonl has no rows"),
        ("a.json", b'[\n{"prompt": "a"}\n{"prompt": "b"}]', "a.json line 3: it is not JSON"),
        ("a.csv", CSV.encode("cp1252"), "line 2: it is not UTF-8"),
        ("a.csv", CSV.encode() + b"How many, then?,3\n", "line 5: the header has 2 cells but it has 3"),
        ("a.csv", CSV.encode() + b'"open,3\nnext,4\n', "line 5: unexpected end of data"),
        ("a.csv", b"prompt,answer,answer\na,b,c\n", "two columns named 'answer'"),
        ("a.csv", b"promt,answer\na,b\n", "no column 'prompt' (data.prompt_key). Did you mean 'promt'?"),
        ("a.parquet", b"PAR1 cut short", "a.parquet cannot be read as parquet"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.arrow", b"", "a.arrow cannot be read as arrow"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:40], "cannot be read as json"),
        ("a.xlsx", b"PK", "not a table that can be read"),
    ],
)
def test_a_broken_table_is_named_with_its_line(load, name, data, message):
    Path(name).write_bytes(data)

    with pytest.raises(UserError) as raised:
        load(name)

    assert message in str(raised.value)


def test_a_row_over_the_size_limit_is_refused(load, monkeypatch):
    monkeypatch.setattr(text_tables, "MAX_ROW_CHARACTERS", 100)

    with pytest.raises(UserError, match="line 2 is over the limit of 100 characters"):
        load([{"prompt": "a"}, {"prompt": "a" * 100}])


def test_answers_of_mixed_types_keep_their_text(load):
    written = [
        '"007"',
        "1.50",
        "7",
        "1e3",
        "12345678901234567890123",
        "true",
        '"2024-01-02"',
        '""',
        '[1, "02"]',
        '{"a": 1.5}',
    ]
    Path("a.jsonl").write_text("".join(f'{{"prompt": "?", "answer": {text}}}\n' for text in written))

    tasks = load("a.jsonl")

    assert [task.answer for task in tasks] == [
        *["007", "1.50", "7", "1e3", "12345678901234567890123", "true", "2024-01-02", ""],
        *[[1, "02"], {"a": 1.5}],
    ]
    assert type(tasks[1].columns["answer"]) is float


@pytest.mark.parametrize(
    ("column", "text"), [(pa.array([Decimal("1.50")]), "1.50"), (pa.array([0.1], "float32"), "0.1"), ([b"007"], "007")]
)
def test_parquet_answers_keep_their_text(load, column, text):
    pq.write_table(pa.table({"prompt": ["?"], "answer": column}), "a.parquet")

    assert load("a.parquet")[0].answer == text


def test_a_media_column_may_be_null_for_thousands_of_rows(load):
    noise(56, 56).save("a.png")

    tasks = load([{"prompt": "?", "images": None}] * 3000 + [{"prompt": "<image>", "images": ["a.png"]}])

    assert (len(tasks), len(tasks[3000].media), tasks[3000].id) == (3001, 1, "train/3000")


def test_csv_cells_hold_lists_as_text(load):
    noise(56, 56).save("a.png")
    Path("a.csv").write_text(
        "prompt;images;answer\nnone;;1\nnone;[];1\n<image>;a.png;1\n<image><image>;['a.png', 'a.png'];1\n"
        '[{"role": "user", "content": "<image>"}];["a.png"];1\n'
    )

    tasks = load("a.csv")

    assert [len(task.media) for task in tasks] == [0, 0, 1, 2, 1]
    assert tasks[4].messages == [{"role": "user", "content": [{"type": "image"}]}]


def save_arrow(table, name, **options):
    with pa.ipc.new_file(name, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=2)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.parquet", lambda table, name: pq.write_table(table, name, row_group_size=3)),
        ("a.arrow", save_arrow),
        ("a.feather", lambda table, name: save_arrow(table, name, compression="lz4")),
    ],
)
def test_embedded_media_stay_out_of_the_task(load, format_of, name, save):
    pictures = [noise(112, 84, seed) for seed in range(4)]
    pictures[3].save("outside.png")
    cells = [{"bytes": png(picture), "path": "gone.png"} for picture in pictures[:3]]
    table = {
        "prompt": ["<image><image>", "text", "<image>", "<video><image>"],
        "images": [cells[:2], None, cells[2:], [{"bytes": None, "path": "outside.png"}]],
        "videos": pa.array([None, None, None, write_clip(Path("a.mp4"), 4).read_bytes()], pa.large_binary()),
        "answer": list("abcd"),
    }
    save(pa.table(table), name)

    tasks = load(name)
    media = [medium for task in tasks for medium in build_prompt(task, format_of()).media]

    assert max(len(pickle.dumps(task)) for task in tasks) < 2000
    assert tasks[2].columns["images"] == [{"bytes": None, "path": "gone.png"}]
    assert frame_numbers(media.pop(3).pixels.get()) == [0, 1, 2, 3]
    assert np.array_equal([medium.pixels.get()[0] for medium in media], pictures)


def test_an_arrow_table_is_read_in_place(load):
    save_arrow(pa.table({"prompt": ["<image>"], "images": [png(noise(56, 56))], "answer": ["a"]}), "a.arrow")

    assert load("a.arrow")[0].media[0].source.path == str(Path("a.arrow").absolute())


def test_base64_stays_out_of_the_task(load, format_of):
    uri = "data:image/png;base64," + base64.b64encode(png(noise(84, 84))).decode()

    task = load([{"prompt": "<image>", "images": [uri]}])[0]

    assert len(pickle.dumps(task)) < 2000
    assert np.array_equal(build_prompt(task, format_of()).media[0].pixels.get()[0], noise(84, 84))


def answers(tasks):
    return "".join(task.answer for task in tasks)


def write_answers(path, letters):
    return write_jsonl(Path(path), [{"prompt": "?", "answer": letter} for letter in letters])


def test_folders_splits_and_slices(load):
    for name, letters in {
        "train-1": "cd",
        "train-0": "ab",
        "val/x": "v",
        "testmini": "m",
        ".hidden/train": "!",
    }.items():
        write_answers(f"set/{name}.jsonl", letters)
    write_answers("plain/1.jsonl", "p"), write_answers("plain/2.jsonl", "q"), write_answers("only/test.jsonl", "t")
    expected = {"set": "abcd", "set@validation": "v", "set/@val": "v", "set@testmini": "m", "plain": "pq"}
    expected |= {
        "only@test": "t",
        "set@train[:3]": "abc",
        "set@train[-25%:]": "d",
        "plain/1.jsonl@train": "p",
        "set/train-*.jsonl": "abcd",
    }

    assert {entry: answers(load(entry)) for entry in expected} == expected
    with pytest.raises(UserError, match=r"set has no split 'test'. Add one of @train, @validation"):
        load("set@test")
    with pytest.raises(UserError, match=r"set/gone.jsonl does not exist"):
        load("set/gone.jsonl")


def test_a_folder_from_save_to_disk(load, format_of):
    import datasets

    rows = {"prompt": ["<image>"], "images": [[noise(56, 56)]], "answer": ["007"]}
    splits = {"train": datasets.Dataset.from_dict(rows), "test": datasets.Dataset.from_dict(rows | {"answer": ["t"]})}
    datasets.DatasetDict(splits).save_to_disk("saved")

    assert (answers(load("saved")), answers(load("saved@test"))) == ("007", "t")
    assert np.array_equal(build_prompt(load("saved")[0], format_of()).media[0].pixels.get()[0], noise(56, 56))


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_hub_id_with_subset_and_split(load, monkeypatch, tmp_path, suffix):
    import datasets

    Path("repo").mkdir()
    Path("repo/README.md").write_text(
        f"---\nconfigs:\n- config_name: hard\n  data_files:\n  - split: test\n    path: rows.{suffix}\n---\n"
    )
    pq.write_table(pa.table({"prompt": ["?"], "answer": ["007"]}), "repo/rows.parquet")
    Path("repo/rows.csv").write_text("prompt,answer\n?,007\n")
    real = datasets.load_dataset_builder  # a local repository stands in for the Hub's
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(
        datasets,
        "load_dataset_builder",
        lambda name, subset: real({"org/set": "repo"}[name], subset, cache_dir=str(tmp_path / "hub")),
    )

    task = load("org/set:hard@test")[0]

    assert (task.answer, task.location.rsplit(" ", 2)[0]) == ("007", "org/set:hard@test")
    with pytest.raises(UserError, match=r"org/set has no split to train on.*add @test"):
        load("org/set:hard")
