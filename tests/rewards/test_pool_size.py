import os

import psutil
import pytest

from easyr1.rewards import pool
from easyr1.rewards.pool_size import pool_size, usable_cores, usable_memory
from tests.support.runs import REWARD, assert_identical

GB = 2**30
SCRIPT = "def main(inputs):\n    return [0] * len(inputs)\n"
STATELESS = "STATELESS = True\n"


def test_the_size_follows_the_cores_and_the_memory():
    assert [pool_size(cores, 128 * GB, GB / 8) for cores in (1, 2.5, 16, 192)] == [1, 1, 8, 16]
    assert [pool_size(64, 100 * GB, GB, pools) for pools in (1, 2, 9)] == [5, 2, 1]


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({}, 64, None),
        ({"cpu.max": "max 100000", "memory.max": "max"}, 64, None),
        ({"job/cpu.max": "450000 100000", "job/step/cpu.max": "max 100000", "job/memory.max": "4096"}, 4.5, 4096),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 64, None),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "800000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 8, None),
        ({"memory/job/memory.limit_in_bytes": "8192"}, 64, 8192),
    ],
)
def test_the_limits_of_a_container_or_a_job_count(tmp_path, monkeypatch, files, cores, memory):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["proc/self/cgroup"] = "4:memory:/job\n2:cpu,cpuacct:/docker/abc\n0::/job/step"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (cores, memory or psutil.virtual_memory().total)


@pytest.mark.parametrize(
    ("source", "num_cpus", "size"),
    [
        (SCRIPT, None, 1),
        (STATELESS + SCRIPT, None, 3),
        (STATELESS + SCRIPT, 1, 1),
        (STATELESS + SCRIPT + "table = b'x' * 2**27", None, 1),
    ],
    ids=["may keep state", "stateless", "set in the config", "too large for two"],
)
def test_only_a_stateless_script_gets_more_than_it_was_given(start_pool, monkeypatch, source, num_cpus, size):
    monkeypatch.setattr(pool, "usable_cores", lambda: 6)
    monkeypatch.setattr(pool, "usable_memory", lambda: 5 * GB)
    started = start_pool(source, num_cpus=num_cpus)
    started.wait_ready()
    assert started.size == size


def test_a_run_is_the_same_on_any_machine(project, monkeypatch):
    """Even with a reward that depends on which groups share its call, and on the seed that follows from them."""
    noisy = "import random\ndef noisy(items):\n    return [random.random() * len(items) for _ in items]\n"
    folder, runs = project(reward=REWARD + STATELESS + noisy), []
    for cores in (2, 6):
        monkeypatch.setattr(pool, "usable_cores", lambda cores=cores: cores)
        runs.append(folder.train("worker.reward.reward_function=reward.py:noisy", name=f"on {cores}"))
    assert_identical(*runs)
