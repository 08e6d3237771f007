import json
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from easyr1.messages import UserError
from easyr1.plugins import Script, split_spec

KEY = "data.row_transform"


@pytest.fixture(autouse=True)
def own_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return str(path)


def load(path, source):
    return Script.read(write(path, source), KEY).load()


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("a.py:fn", ("a.py", "fn")),
        ("a.py", ("a.py", "main")),
        ("a.py:", ("a.py", "main")),
        ("runs/12:30/a.py", ("runs/12:30/a.py", "main")),
        ("runs/12:30/a.py:fn", ("runs/12:30/a.py", "fn")),
    ],
)
def test_split_spec(spec, expected):
    assert split_spec(spec) == expected


@pytest.mark.parametrize("name", ["math.py", "random.py", "pytest.py", "my reward.v2.py", "奖励 100%.py", "no_suffix"])
def test_any_file_name_works_and_hides_nothing(tmp_path, name):
    source = """
        from __future__ import annotations
        import dataclasses, math, random, pytest

        @dataclasses.dataclass
        class Point:
            x: float

        def main():
            return Point(math.sqrt(4)), random.Random, pytest.approx
    """
    point, generator, approx = load(tmp_path / name, source)()
    assert pickle.loads(pickle.dumps(point)).x == 2
    assert (generator.__module__, approx) == ("random", pytest.approx)


def test_siblings_import_at_once_and_later(tmp_path):
    write(tmp_path / "early.py", "VALUE = 1")
    write(tmp_path / "late/__init__.py", "")
    write(tmp_path / "late/part.py", "from early import VALUE")
    source = """
        import early

        def main():
            from late.part import VALUE
            return early.VALUE + VALUE
    """
    assert load(tmp_path / "script.py", source)() == 2


def test_a_sibling_never_hides_the_standard_library(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    for name in ("math", "colorsys"):
        write(tmp_path / f"{name}.py", "raise RuntimeError('the sibling ran')")
    main = load(tmp_path / "script.py", "import math, colorsys\nmain = lambda: colorsys.rgb_to_hsv(math.cos(0), 0, 0)")
    assert main() == (0, 1, 1)


def test_a_sibling_overrides_an_installed_package_for_the_script_only(tmp_path):
    write(tmp_path / "pytest.py", "MINE = True")
    assert load(tmp_path / "script.py", "import pytest\nmain = lambda: pytest.MINE")()
    assert sys.modules["pytest"] is pytest


def test_two_scripts_each_get_their_own_sibling_of_one_name(tmp_path):
    for folder in "ab":
        write(tmp_path / folder / "common.py", f"NAME = {folder!r}")
    mains = [load(tmp_path / folder / "script.py", "import common\nmain = lambda: common.NAME") for folder in "ab"]
    assert [main() for main in mains] == ["a", "b"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_script_may_use_multiprocessing(tmp_path, method):
    write(tmp_path / "offset.py", "OFFSET = 1")
    source = """
        import math, multiprocessing, offset

        def root(x):
            return math.sqrt(x) + offset.OFFSET

        def main(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.map(root, [4, 9])
    """
    program = "import sys, easyr1.plugins as p; print(p.Script.read(sys.argv[1], 'key').load()(sys.argv[2]))"
    command = [sys.executable, "-c", program, write(tmp_path / "math.py", source), method]
    assert json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1])) == [3, 4]


def test_it_loads_where_the_file_is_missing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "script.py", "def where(): return __file__")
    plugin = pickle.loads(pickle.dumps(Script.read("script.py:where", KEY)))
    (tmp_path / "script.py").unlink()
    assert plugin.load()() == str(tmp_path / "script.py")


def test_a_file_runs_once_until_it_is_edited(tmp_path):
    first = load(tmp_path / "script.py", "main = lambda: 1")
    assert load(tmp_path / "script.py", "main = lambda: 1") is first
    assert load(tmp_path / "script.py", "main = lambda: 2")() == 2


def test_it_is_imported_with_arguments_of_its_own(tmp_path):
    source = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--weight", default=3)
        weight = parser.parse_args().weight
        main = lambda: weight
        if __name__ == "__main__":
            raise SystemExit
    """
    arguments = list(sys.argv)
    assert load(tmp_path / "script.py", source)() == 3
    assert sys.argv == arguments


@pytest.mark.parametrize(
    "content", ["\ufeffdef main():\r\n    return 'é'\r\n".encode(), b"# coding: latin-1\nmain = lambda: '\xe9'"]
)
def test_encodings_that_python_reads(tmp_path, content):
    (tmp_path / "script.py").write_bytes(content)
    assert Script.read(str(tmp_path / "script.py"), KEY).load()() == "é"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def main(:", "not valid Python.*line 1"),
        ("\0", "not valid Python"),
        ("def compute_score(x): ...", "no function `main`.*script.py:compute_score"),
        ("main = 3", "no function `main`.*defines none"),
        ("x = 1\ny = x / 0", "line 2.*y = x / 0.*ZeroDivisionError"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("from verl.workers.reward import RewardInput", "easyr1.rewards.inputs.*reward_functions/"),
    ],
)
def test_a_broken_script_is_named_with_its_key(tmp_path, source, expected):
    with pytest.raises(UserError, match=f"(?s){KEY}: .*script.py.*{expected}") as raised:
        load(tmp_path / "script.py", source)
    assert "plugins.py" not in str(raised.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=rf"{KEY}: cannot read .*gone\.py"):
        Script.read(f"{tmp_path}/gone.py:fn", KEY)
