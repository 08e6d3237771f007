import errno
import fcntl
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import xxhash

from easyr1.checkpoint.run_folder import RunFolder, open_checkpoint, require_shared
from easyr1.checkpoint.state import Best, TrainerState
from easyr1.checkpoint.tensors import load, start_save
from easyr1.messages import UserError
from tests.checkpoint.support import commit, contents, flip_a_bit


@pytest.fixture
def run(tmp_path):
    with RunFolder(tmp_path / "run") as folder:
        yield folder


def resumed_step(path):
    """The step that a restart finds, once its weights are seen to be that step's."""
    checkpoint, state = RunFolder(path).latest(), {"model.w": torch.zeros(300)}
    load(state, checkpoint.path / "actor", None)
    assert state["model.w"].eq(checkpoint.step).all()
    return checkpoint.step


def foreign(run, step):
    actor = run.path / f"global_step_{step}" / "actor"
    actor.mkdir(parents=True)
    torch.save({"w": torch.ones(3)}, actor / "model_world_size_1_rank_0.pt")
    return actor


def test_a_commit_from_a_thread_writes_the_state_the_manifest_and_the_tracker(run):
    assert run.latest() is None
    state = TrainerState(score=0.1 + 0.2, tracker={2: "é", 10: "x"}, lowest_scores={"overall": float("-inf")})
    state.best = Best(9, 0.123456)
    with ThreadPoolExecutor() as pool:
        folder = pool.submit(commit, run, 12, state).result()
    checkpoint = run.latest()
    assert (checkpoint.path, checkpoint.step) == (run.path / "global_step_12", 12)
    assert checkpoint.state == replace(state, tracker={"2": "é", "10": "x"})
    files = contents(folder)
    listed = json.loads(files.pop("checkpoint.json"))["files"]
    assert listed == {name: {"bytes": len(b), "xxh3_128": xxhash.xxh3_128_hexdigest(b)} for name, b in files.items()}
    assert json.loads((run.path / "checkpoint_tracker.json").read_text()) == {
        "best_global_step": 9,
        "best_val_reward_score": 0.1235,
        "last_global_step": 12,
        "last_actor_path": str(folder / "actor"),
    }


def test_a_moved_folder_resumes_whatever_the_tracker_says(run, tmp_path):
    for step in (9, 10):
        commit(run, step)
    moved = shutil.copytree(run.path, tmp_path / "moved")
    (moved / "checkpoint_tracker.json").write_text("{")
    assert RunFolder(moved).latest().path == moved / "global_step_10"
    assert open_checkpoint(moved / "global_step_9/actor").step == 9


@pytest.mark.parametrize("file", ["actor/__0_0.distcp", "actor/.metadata", "checkpoint.json"])
@pytest.mark.parametrize("damage", [flip_a_bit, os.remove, lambda path: os.truncate(path, 100)])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(run, caplog, file, damage):
    commit(run, 1)
    damage(commit(run, 2) / file)
    assert resumed_step(run.path) == 1
    assert f"global_step_2 is damaged: {file}" in caplog.text
    damage(run.path / "global_step_1" / file)
    with pytest.raises(UserError, match=r"(?s)No checkpoint.*global_step_2.*global_step_1"):
        run.latest()


def test_a_newer_format_is_refused_and_never_pruned(run):
    (commit(run, 1) / "checkpoint.json").write_text('{"format_version": 3}')
    commit(run, 2)
    run.prune(1, None)
    assert run.steps() == [1, 2]
    (commit(run, 3) / "checkpoint.json").write_text('{"format_version": 3}')
    with pytest.raises(UserError, match=r"format version 3.*Upgrade"):
        run.latest()


def test_a_folder_in_the_way_is_set_aside(run):
    kept = []
    for _ in range(2):
        flip_a_bit(commit(run, 1) / "actor/__0_0.distcp")
        kept.append(contents(run.path / "global_step_1"))
    commit(run, 1)
    run.prune(1, None)
    assert [contents(run.path / f"global_step_1.replaced_{number}") for number in (1, 2)] == kept
    assert (run.steps(), resumed_step(run.path)) == ([1], 1)


@pytest.mark.parametrize(
    ("limit", "best", "left"),
    [(-1, 1, [1, 2, 3, 10]), (1, None, [10]), (1, 2, [2, 10]), (2, 1, [1, 10]), (2, 10, [3, 10]), (2, 7, [3, 10])],
)
def test_pruning_counts_and_spares_the_newest_and_the_best(run, limit, best, left):
    for step in (1, 2, 3, 10):
        commit(run, step)
    run.prune(limit, best and Best(best, 1.0))
    assert run.steps() == left
    assert not list(run.path.glob(".unfinished*"))


def test_a_later_damaged_checkpoint_does_not_pass_for_the_newest(run):
    commit(run, 10)
    flip_a_bit(commit(run, 20) / "actor/__0_0.distcp")
    assert run.latest().step == 10
    run.prune(1, None)
    assert run.steps() == [10, 20]
    commit(run, 15)
    run.prune(1, None)
    assert (run.steps(), resumed_step(run.path)) == ([15, 20], 15)


def test_another_trainers_checkpoints_are_found_and_never_pruned(run, caplog):
    foreign(run, 5)
    os.truncate(foreign(run, 6) / "model_world_size_1_rank_0.pt", 200)
    assert (run.latest().step, run.latest().state) == (5, None)
    assert "global_step_6/actor is damaged" in caplog.text
    for step in (7, 8):
        commit(run, step)
        run.prune(1, None)
    assert run.steps() == [5, 6, 8]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_with_a_limit_of_one_a_save_cut_at_any_point_leaves_a_checkpoint(tmp_path, monkeypatch, error):
    def counted(function):
        def call(*arguments, **options):
            if next(calls) >= cut:  # as after a kill, nothing later reaches the disk either
                raise error
            return function(*arguments, **options)

        return call

    found = []
    for cut in itertools.count():
        path, calls = tmp_path / str(cut), itertools.count()
        with RunFolder(path) as run:
            commit(run, 1)
            with monkeypatch.context() as patch:
                for name in ("mkdir", "fsync", "rename", "replace", "unlink", "rmdir"):
                    patch.setattr(os, name, counted(getattr(os, name)))
                try:
                    commit(run, 2)
                    run.prune(1, None)
                except type(error):
                    pass
        found.append(resumed_step(path))
        assert all(open_checkpoint(folder) for folder in path.glob("global_step_*"))
        with RunFolder(path):
            assert not list(path.glob(".unfinished*"))
        if next(calls) <= cut:
            break
    assert found == sorted(found) and found.count(1) > 5 and found.count(2) > 5


def test_a_save_without_one_ranks_file_is_not_committed(run):
    staged = run.stage(1)
    start_save({"w": torch.ones(3)}, staged / "actor", None).result()
    (staged / "actor/__0_0.distcp").unlink()
    with pytest.raises(UserError, match=r"__0_0\.distcp is missing"):
        run.commit(1, TrainerState())
    assert run.steps() == []
    assert run.stage(1) != staged and not staged.exists()


def test_a_path_that_a_worker_does_not_share_is_refused(run, tmp_path):
    require_shared(run.marker)
    with RunFolder(tmp_path / "same_path_on_another_machine") as local, pytest.raises(UserError, match="shares"):
        require_shared(local.path / run.marker.name)


def test_a_second_run_in_one_process_is_refused(run):
    with pytest.raises(UserError, match="Another run"), RunFolder(run.path):
        pass
    assert run.marker.exists()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gives_only_a_warning(tmp_path, monkeypatch, caplog, code):
    def unsupported(descriptor, operation):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with RunFolder(tmp_path) as run:
        commit(run, 1)
    assert "cannot be locked" in caplog.text


def test_a_live_run_blocks_and_a_killed_one_does_not_even_if_its_child_lives(tmp_path, pytestconfig):
    program = (
        "import os, pathlib, sys; from easyr1.checkpoint.run_folder import lock_folder\n"
        "with lock_folder(pathlib.Path(sys.argv[1])):\n"
        "    if os.fork(): print('held', flush=True)\n"
        "    sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], cwd=pytestconfig.rootpath, **pipes) as other:
        assert other.stdout.readline() == b"held\n"
        with pytest.raises(UserError, match=f"process {other.pid} "), RunFolder(tmp_path):
            pass
        other.send_signal(signal.SIGKILL)
        other.wait()
        with RunFolder(tmp_path) as run:
            assert run.free_bytes() > 0


def test_a_path_that_is_no_checkpoint_is_named(run):
    with pytest.raises(UserError, match="no such folder"):
        open_checkpoint(run.path / "global_step_3")
    with pytest.raises(UserError, match="Name a global_step_N folder"):
        open_checkpoint(run.path)
