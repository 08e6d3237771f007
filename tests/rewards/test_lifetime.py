"""Signals, and that nothing outlives the trainer."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import CancelledError

import psutil
import pytest

# Leaves an orphan in a session of its own, tells who is running, and waits for the file `go`.
SCRIPT = """
import os, pathlib, re, subprocess, time
folder = pathlib.Path(__file__).parent

def main(inputs):
    orphan = subprocess.check_output("sleep 600 >/dev/null 2>&1 & echo $!", shell=True, start_new_session=True)
    (folder / "draft").write_text(f"{os.getppid()} {os.getpid()} {int(orphan)}")
    (folder / "draft").rename(folder / "pids")
    if inputs[0]["response"] == "hang":
        re.match("(a+)+$", "a" * 99 + "!")  # never lets another thread run
    while not (folder / "go").exists():
        time.sleep(0.01)
    return [1]
"""
TRAINER = """
import signal, sys
from easyr1.config.schema import RewardConfig
from easyr1.rewards.pool import RewardPool

for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
with RewardPool(RewardConfig(reward_function=sys.argv[1], timeout=600, max_failure_share=0)) as pool:
    print(pool.submit([[{"response": sys.argv[2]}]], ["row"]).result())
"""
pytestmark = pytest.mark.timeout(120)


def scoring_processes(folder):
    while not (folder / "pids").exists():
        time.sleep(0.01)
    return [psutil.Process(int(pid)) for pid in (folder / "pids").read_text().split()]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def start_trainer(tmp_path, repository):
    trainers = []

    def start(response):
        (tmp_path / "reward.py").write_text(SCRIPT)
        command = [sys.executable, "-c", TRAINER, tmp_path / "reward.py", response]
        trainers.append(subprocess.Popen(command, cwd=repository, stdout=subprocess.PIPE, start_new_session=True))
        return trainers[-1]

    yield start
    for trainer in trainers:
        trainer.kill()
        trainer.communicate()


def test_closing_ends_a_hung_call_and_all_it_started(start_pool, tmp_path):
    pool = start_pool(SCRIPT, timeout=1e12)
    futures = [pool.submit([[{"response": "hang"}]], ["row"]) for _ in range(2)]
    processes = scoring_processes(tmp_path)
    pool.close()
    assert not any(map(is_running, processes))
    for future in futures:
        with pytest.raises(CancelledError):
            future.result()


def test_starting_and_closing_do_not_wait_for_the_import(start_pool):
    pool = start_pool("import time; time.sleep(600)")
    pool.close()
    with pytest.raises(CancelledError):
        pool.wait_ready()


def test_nothing_outlives_a_killed_trainer(start_trainer, tmp_path):
    trainer = start_trainer("hang")
    processes = scoring_processes(tmp_path)
    os.killpg(trainer.pid, signal.SIGKILL)
    deadline = time.monotonic() + 60
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(map(is_running, processes))


@pytest.mark.parametrize(
    ("number", "every_process"), [(signal.SIGINT, False), (signal.SIGTERM, False), (signal.SIGTERM, True)]
)
def test_a_signal_to_the_job_is_no_scoring_failure(start_trainer, tmp_path, number, every_process):
    trainer = start_trainer("wait")
    processes = scoring_processes(tmp_path)
    os.killpg(trainer.pid, number)
    for process in processes[:2] if every_process else []:  # as a scheduler does
        process.send_signal(number)
    (tmp_path / "go").touch()
    assert trainer.stdout.read() == b"[[{'overall': 1.0}]]\n"
    assert trainer.wait() == 0
    assert not any(map(is_running, processes))
