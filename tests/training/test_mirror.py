"""`trainer.remote_checkpoint_path`, on a folder and on a real S3 server."""

import io
import json
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from easyr1.checkpoint.remote import RemoteStore
from easyr1.checkpoint.run_folder import RunFolder
from easyr1.config.schema import TrainerConfig
from easyr1.messages import UserError
from easyr1.training import mirror
from tests.support.runs import assert_identical, wait_for

GATED = """
import os, time

def gated(items):
    while os.path.exists(os.path.join(os.path.dirname({gate!r}), "run/global_step_1")) and not os.path.exists({gate!r}):
        time.sleep(0.05)
    return score(items)
"""


class Bucket:
    """rclone's S3 server on loopback. It can be stopped, and started again."""

    def __init__(self, folder):
        (folder / "runs").mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.folder, self.port = folder, probe.getsockname()[1]

    def start(self):
        command = [
            "rclone",
            "serve",
            "s3",
            f"--addr=127.0.0.1:{self.port}",
            "--auth-key=tester,not-a-secret",
            self.folder,
        ]
        self.server = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        wait_for(self.answers, 30)

    def answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def stop(self):
        self.server.kill()
        self.server.wait()


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    server = Bucket(tmp_path / "s3")
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{server.port}", "EC2_METADATA_DISABLED": "true", "MAX_ATTEMPTS": "1"}
    settings |= {"ACCESS_KEY_ID": "tester", "SECRET_ACCESS_KEY": "not-a-secret", "DEFAULT_REGION": "us-east-1"}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server.start()
    yield server
    server.stop()


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.s3)])
def url(request, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "RETRY_SECONDS", (0.05, 0.05))
    monkeypatch.setattr(mirror, "_LARGE_BYTES", 2**16)  # so that the tiny model's shard counts as large
    if request.param == "folder":
        return str(tmp_path / "remote")
    request.getfixturevalue("bucket")
    return "s3://runs/demo"


def settings(url, steps):
    return [f"trainer.remote_checkpoint_path={url}", f"trainer.max_steps={steps}", "trainer.save_freq=1"]


def stored_steps(url):
    index = RemoteStore(url).read_index()
    return [each.step for each in index.checkpoints] if index else []


def test_a_fresh_machine_goes_on_as_an_unbroken_run(project, url):
    folder = project()
    shutil.rmtree(folder.train(*settings(url, 2), "trainer.save_limit=1").folder)
    assert stored_steps(url) == [2]
    resumed = folder.train(*settings(url, 4), "trainer.save_limit=1")
    assert_identical(resumed, folder.train("trainer.max_steps=4", "trainer.save_freq=1", name="unbroken"))
    store = RemoteStore(url)
    results = store.read_index().checkpoints  # each holds the model of a finished command, so pruning leaves it
    assert [each.step for each in results if "actor/huggingface/model.safetensors" in each.files] == [2, 4]
    stored = {path.split("/")[-2] for path in store.files.glob(f"{store.root}/*/checkpoint.json")}
    assert stored == {each.folder for each in results} and len(results) == 2


def test_an_unfinished_upload_is_not_resumed_from_and_displaces_nothing(project, url, monkeypatch, caplog):
    folder, put = project(), RemoteStore.put
    folder.train(*settings(url, 1), "trainer.save_limit=1")

    def cut_off(store, name, source):
        if name.endswith(".distcp"):
            put(store, name, io.BytesIO(source.read(100)))
            raise ConnectionError("the line is down")
        put(store, name, source)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="lacks its end"):
        patch.setattr(RemoteStore, "put", cut_off)
        folder.train(*settings(url, 2), "trainer.save_limit=1")
    assert stored_steps(url) == [1] and "Training continues" in caplog.text and folder.run("run").steps == [1, 2]
    fresh = folder.train(*settings(url, 2), "trainer.save_limit=1", name="fresh")
    assert "Resuming from step 1" in caplog.text and stored_steps(url) == [1, 2]
    assert_identical(fresh, folder.run("run"))


@pytest.mark.s3
def test_training_goes_on_through_an_outage_and_the_store_catches_up(project, bucket, monkeypatch, caplog):
    monkeypatch.setattr(mirror, "RETRY_SECONDS", (0.5,) * 20)
    url, folder = "s3://runs/demo", project()
    gate = folder.folder / "gate"
    reward = folder.folder / "reward.py"
    reward.write_text(reward.read_text() + GATED.format(gate=str(gate)))

    def outage():
        try:
            wait_for(lambda: stored_steps(url))
            bucket.stop()
        finally:
            gate.touch()
        wait_for(lambda: 5 in folder.run("run").steps and "Training continues" in caplog.text, 120)
        bucket.start()

    thread = threading.Thread(target=outage)
    thread.start()
    folder.train(*settings(url, 5), "worker.reward.reward_function=reward.py:gated", "worker.reward.num_cpus=1")
    thread.join()
    assert stored_steps(url) == [1, 2, 3, 4, 5] and "work again" in caplog.text


@pytest.mark.s3
def test_a_mistyped_bucket_is_refused_before_training(project, bucket):
    with pytest.raises(UserError, match="remote_checkpoint_path: cannot use s3://rnus/demo"):
        project().train(*settings("s3://rnus/demo", 1))


def refuse(monkeypatch, *operations):
    """Have the store answer these calls of S3's API as a bucket's policy would."""
    from fsspec.asyn import sync_wrapper
    from s3fs import S3FileSystem

    call = S3FileSystem._call_s3

    async def call_unless_refused(files, operation, *arguments, **keywords):
        if operation in operations:
            raise PermissionError(f"{operation} is denied")
        return await call(files, operation, *arguments, **keywords)

    monkeypatch.setattr(S3FileSystem, "_call_s3", call_unless_refused)
    monkeypatch.setattr(S3FileSystem, "call_s3", sync_wrapper(call_unless_refused))


@pytest.mark.s3
def test_a_store_without_bulk_deletes_and_copies_is_mirrored_and_pruned(project, bucket, monkeypatch):
    refuse(monkeypatch, "delete_objects", "copy_object")
    url, folder = "s3://runs/demo", project()
    gate, reward = folder.folder / "gate", folder.folder / "reward.py"
    reward.write_text(reward.read_text() + GATED.format(gate=str(gate)))
    with ThreadPoolExecutor(1) as thread:  # the run goes on once the store has an early step, which must then go
        early = thread.submit(wait_for, lambda: stored_steps(url), 120)
        early.add_done_callback(lambda _: gate.touch())
        folder.train(*settings(url, 4), "trainer.save_limit=1", "worker.reward.reward_function=reward.py:gated")
    store = RemoteStore(url)
    [last] = store.read_index().checkpoints
    assert max(early.result()) < last.step == 4
    assert {path.split("/")[2] for path in store.files.find(store.root)} == {last.folder, "logs", "mirror.json"}


@pytest.mark.s3
@pytest.mark.parametrize("operation", ["put_object", "upload_part", "list_objects_v2", "delete_object"])
def test_a_store_that_refuses_a_needed_call_is_found_before_training(bucket, monkeypatch, tmp_path, operation):
    refuse(monkeypatch, operation)
    with pytest.raises(UserError, match=f"cannot use s3://runs/demo: .*{operation} is denied"):
        mirror.Mirror(TrainerConfig(remote_checkpoint_path="s3://runs/demo"), RunFolder(tmp_path / "run"))


def test_damage_on_either_side_costs_only_that_checkpoint(project, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(mirror, "_LARGE_BYTES", 2**16)
    folder, remote = project(), tmp_path / "remote"
    run = folder.train(*settings(remote, 2))
    [first], [second] = (remote.glob(f"global_step_{step}.*/actor/*.distcp") for step in (1, 2))
    whole = first.read_bytes()
    (run.folder / "global_step_1/actor" / first.name).write_bytes(b"damaged")
    folder.train(*settings(remote, 2))
    assert first.read_bytes() == whole
    second.write_bytes(bytes(second.stat().st_size))
    assert folder.train(*settings(remote, 2), name="fresh").steps == [1, 2]
    assert "fails its checksum" in caplog.text and "Resuming from step 1" in caplog.text
    caplog.clear()
    folder.train(*settings(remote, 2), name="third")
    assert "Resuming from step 2" in caplog.text and "damaged" not in caplog.text


def test_going_back_is_mirrored_and_two_runs_never_share_a_place(project, tmp_path):
    folder, remote = project(), str(tmp_path / "remote")
    run = folder.train(*settings(remote, 3))
    folder.train(*settings(remote, 2), f"trainer.load_checkpoint_path={run.folder}/global_step_1")
    assert stored_steps(remote) == [1, 2]

    folder.train("trainer.max_steps=1", name="other")
    with pytest.raises(UserError, match="holds another run"):
        folder.train(*settings(remote, 2), name="other")

    old = mirror.Mirror(TrainerConfig(remote_checkpoint_path=remote), RunFolder(run.folder))
    folder.train(*settings(remote, 3), name="new machine")
    with pytest.raises(UserError, match="lacks its end"), old.running():
        pass
    assert stored_steps(remote) == [1, 2, 3]


def test_a_new_run_never_takes_over_the_place_of_an_old_one(project, tmp_path):
    folder, remote = project(), str(tmp_path / "remote")
    folder.train(*settings(remote, 1))
    for override, message in (
        ("trainer.experiment_name=second", "holds another run, easy_r1/demo, and this is easy_r1/second"),
        ("trainer.find_last_checkpoint=false", "already holds a run"),
    ):
        with pytest.raises(UserError, match=f"remote_checkpoint_path: .* {message}"):
            folder.train(*settings(remote, 3), override, name="new")
        assert not folder.run("new").steps and stored_steps(remote) == [1]
    with pytest.raises(UserError, match=r"(?s)different data.*come from trainer.remote_checkpoint_path"):
        folder.train(*settings(remote, 3), "data.train_files=val.jsonl", name="new")
    folder.train(*settings(remote, 2), "trainer.experiment_name=renamed")  # its own folder knows it by its id
    assert RemoteStore(remote).read_index().name == "easy_r1/renamed"


@pytest.mark.parametrize("place", ["run", "run/backup"])
def test_a_place_inside_the_run_is_refused(project, place):
    folder = project()
    with pytest.raises(UserError, match="lies in the run's own folder"):
        folder.train(*settings(folder.folder / place, 1))


def test_an_index_cannot_name_files_outside_the_run(tmp_path):
    index = {"format_version": 1, "run": "a", "checkpoints": [], "logs": ["../reward.py"]}
    (tmp_path / "mirror.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="outside"):
        RemoteStore(str(tmp_path)).read_index()
