"""What an installer may choose, against what the tests run on."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from easyr1.config.versions import SUPPORTED
from tests.support.runs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
ALLOWED = {
    requirement.name: requirement.specifier
    for lines in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for requirement in map(Requirement, lines)
}


def pinned(name):
    lines = (line for file in (ROOT / "requirements").glob("*.txt") for line in file.read_text().splitlines())
    return [Version(line.split()[0].partition("==")[2]) for line in lines if line.startswith(f"{name}==")]


@pytest.mark.parametrize("name", ALLOWED)
def test_no_version_is_allowed_beyond_the_tested_one(name):
    newest = max(pinned(name))
    assert newest in ALLOWED[name]
    assert f"{newest.major}.{newest.minor + 1}" not in ALLOWED[name] and f"{newest.major + 1}" not in ALLOWED[name]


@pytest.mark.parametrize("name", SUPPORTED)
def test_a_run_warns_by_the_same_ranges(name):
    oldest, newest = map(Version, SUPPORTED[name])
    assert {f">={oldest}", f"<{newest.major}.{newest.minor + 1}"} <= set(map(str, ALLOWED[name]))
