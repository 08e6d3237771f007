"""The Ray that a run starts for itself, in the surroundings that users start it from."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from tests.support.runs import ROOT

pytestmark = pytest.mark.slow

DRIVER = """
import json, os, sys
import ray  # before the run has set its variables
from easyr1.cluster.ray_cluster import connected
from easyr1.config.schema import Config, TrainerConfig

with connected(Config(trainer=TrainerConfig(device="cpu", n_gpus_per_node=1))):
    folder = ray.get(ray.remote(lambda: os.getcwd()).remote(), timeout=120)
    print(json.dumps({"address": ray.get_runtime_context().gcs_address, "folder": folder}), flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """Under `uv run`, which Ray knows by a parent's command line, and with a TMPDIR as long as a Slurm site's."""
    folder = tmp_path_factory.mktemp("driver")
    temporary = tmp_path_factory.mktemp("scratch-" * 6)  # outside the folder, or Ray could pack its own archive
    (folder / "uv").symlink_to("/bin/sh")
    (folder / "run").write_text(f"{shlex.join([sys.executable, '-c', DRIVER])}\nexit $?\n")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment |= {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "TMPDIR": str(temporary)}
    environment["RAY_AUTH_MODE"] = "disabled"  # the default of older versions
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([folder / "uv", "run"], cwd=folder, env=environment, **pipes) as driver:
        yield folder, temporary, environment, json.loads(driver.stdout.readline())
    assert driver.returncode == 0


def test_a_long_tmpdir_still_holds_rays_files(started):
    _, temporary, _, _ = started
    assert list(temporary.glob("ray/session_2*/logs/raylet.out"))


def test_under_uv_run_the_workers_stay_in_the_working_folder(started):
    folder, _, _, seen = started
    assert folder.samefile(seen["folder"])


def test_a_command_without_the_token_is_refused_and_told_why(started):
    folder, _, environment, seen = started
    on_loopback = {"RAY_ADDRESS": seen["address"], "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    environment = environment | on_loopback | {"HOME": str(folder)}
    other = subprocess.run([sys.executable, "-c", DRIVER], env=environment, input="", capture_output=True, text=True)
    message = other.stderr.partition("easyr1.messages.UserError: ")[2]
    assert other.returncode == 1 and "RAY_AUTH_TOKEN" in message
