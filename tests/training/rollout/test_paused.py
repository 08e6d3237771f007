"""The stored form of paused groups."""

import numpy as np
import pytest

from easyr1.messages import UserError
from easyr1.training.rollout.partial import FILE, read_paused, write_paused
from tests.support.runs import ROOT


def test_version_1_opens():
    [group] = read_paused(ROOT / "tests/fixtures/paused_rollouts_1")
    assert (group.number, group.prompt_hash) == (7, 2**64 - 1)
    found = [(r.ids.tolist(), r.log_probs.tolist(), r.steps.tolist(), r.finish_reason) for r in group.responses]
    assert found == [([5, 6], [-0.5, -2.0], [1, 2], None), ([], [], [], None), ([258], [-1.0], [1], "stop")]


def test_nothing_paused_and_a_later_version(tmp_path):
    write_paused([], tmp_path)
    assert read_paused(tmp_path) == []
    np.savez(tmp_path / FILE, version=2)
    with pytest.raises(UserError, match=r"version 2.* Upgrade"):
        read_paused(tmp_path)
