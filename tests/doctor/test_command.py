"""The whole command, on two workers."""

import json

import pytest

from tests.support.ray_nodes import two_ray_nodes
from tests.support.runs import MIXED_ROWS, ROOT, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ray")]

DOCTOR = ("-c", "import sys; from easyr1.cli.main import main; sys.exit(main(['doctor', *sys.argv[1:]]))")
# Python imports this module at start-up, in Ray's workers too. It breaks rank 1's all-to-all.
FAULT = """
import os, sys, time

def break_it(event, arguments):
    if event == "os.putenv" and arguments == (b"RANK", b"1"):
        sys.modules["torch.distributed"].all_to_all_single = lambda *_, **__: time.sleep(1000)

sys.addaudithook(break_it)
"""


def test_a_healthy_machine(project, tmp_path):
    folder = project("qwen2_5_vl")
    before = set(folder.folder.rglob("*"))
    settings = ["trainer.n_gpus_per_node=2", "worker.actor.ulysses_size=2", "--json", str(tmp_path / "report.json")]
    run = folder.command(*settings, "worker.reward.reward_function_kwargs.api_key=hunter2hunter2", program=DOCTOR)
    text = (tmp_path / "report.json").read_text()
    passed = {each["check"] for each in json.loads(text)["findings"] if each["status"] == "passed"}
    assert passed > {"collectives for the actor's Ulysses", "packing, with a shared prompt", "resume", "export"}
    assert "0 failed" in run.output and "hunter2" not in text and set(folder.folder.rglob("*")) == before


@pytest.mark.extra
def test_two_nodes_with_separate_engines(project):
    settings = ["trainer.nnodes=2", "worker.hybrid_engine=false"]
    with two_ray_nodes() as environment:
        run = project("qwen2_5_vl", rows=MIXED_ROWS).command(*settings, program=DOCTOR, env=environment)
    assert all(f"passed   {check}:" in run.output for check in ("media paths", "run folder", "resume")), run.output
    assert "0 failed" in run.output and "Warning" not in run.output, run.output


@pytest.mark.extra
def test_a_hang_names_its_rank(project, tmp_path):
    folder = project()
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    environment = {"PYTHONPATH": f"{ROOT}:{tmp_path}"}
    process = folder.start("trainer.n_gpus_per_node=2", "--timeout=15", program=DOCTOR, env=environment, cold=True)
    output = process.communicate()[0]
    assert process.returncode == 1 and "failed   collectives for the learners" in output, output
    assert "rank 1 does not answer" in output and "rank 0 does not answer" not in output
    assert "not run  resume: the collectives failed" in output
    wait_for(lambda: not folder.processes(), 20)
