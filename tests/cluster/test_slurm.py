"""The shipped batch script on a real Slurm of two nodes. `make test-slurm` gives it a network with only loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from easyr1.cluster.slurm import cpu_counts, own_job, scontrol
from tests.support.runs import ROOT, alive, children, wait_for

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.2 Port=7001 CPUs=2 RealMemory=4000
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.3 Port=7002 CPUs=2 RealMemory=4000
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""


def test_slurms_short_form_of_cpu_counts():
    assert cpu_counts("72(x2),36") == [72, 72, 36]


def test_a_task_of_an_array_is_named_by_its_index(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "70"})
    assert own_job() == "70"
    os.environ.update(SLURM_ARRAY_JOB_ID="70", SLURM_ARRAY_TASK_ID="0")
    assert own_job() == "70_0"


@pytest.fixture
def daemons(tmp_path, monkeypatch):
    assert [name for name, stats in psutil.net_if_stats().items() if stats.isup] == ["lo"], "run make test-slurm"
    (tmp_path / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().partition(".")[0], folder=tmp_path))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    commands = [["/usr/sbin/slurmctld", "-D", "-i"], *(["/usr/sbin/slurmd", "-D", "-N", name] for name in ("n1", "n2"))]
    started = [psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for command in commands]
    try:
        wait_for(lambda: subprocess.getoutput("sinfo --noheader --format=%D%T") == "2idle", 30)
        yield started
        subprocess.run(["scancel", "--user=root"])
    finally:
        for process in alive([*started, *(child for each in started for child in children(each))]):
            process.kill()


@pytest.mark.slurm
def test_a_job_saves_before_its_time_limit_is_requeued_and_leaves_nothing(project, daemons, tmp_path):
    folder = project()
    run, output = folder.run("run"), tmp_path / "job.log"
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # without it Ray asks the clouds' metadata addresses
    environment = {**os.environ, "HOME": str(tmp_path), "PYTHONPATH": str(ROOT), "EASYR1_TEST_TAG": folder.tag}
    environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    del environment["GLOO_SOCKET_IFNAME"]
    (tmp_path / "length.yaml").write_text("trainer: {max_steps: 100000}")
    arguments = ["train", f"config={folder.config}", f"config={tmp_path}/length.yaml"]
    command = ["sbatch", "--parsable", "--gres=none", f"--output={output}", ROOT / "examples/slurm.sbatch", *arguments]
    command.append(f"trainer.save_checkpoint_path={run.folder}")
    job = subprocess.check_output(command, env=environment, cwd=folder.folder, text=True).strip()
    seen = set()

    def until(condition):
        def holds():
            seen.update(folder.processes())
            assert "JobState=FAILED" not in scontrol("show", "job", job), output.read_text()
            return condition()

        wait_for(holds)

    until((run.folder / "experiment_log.jsonl").exists)
    token = next(each.environ().get("RAY_AUTH_TOKEN") for each in alive(seen) if each.name() == "srun")
    assert token and not any(token in " ".join(each.cmdline()) for each in alive(seen))
    scontrol("update", f"JobId={job}", "TimeLimit=10")  # which is when the script asks for its signal
    until(lambda: "JobState=PENDING" in scontrol("show", "job", job))
    assert not alive(seen)
    [saved] = run.steps
    assert saved == run.log[-1]["step"]

    (tmp_path / "length.yaml").write_text(f"trainer: {{max_steps: {saved + 2}}}")
    scontrol("update", f"JobId={job}", "TimeLimit=60", "StartTime=now")
    until(lambda: "JobState=COMPLETED" in scontrol("show", "job", job))
    assert [line["step"] for line in run.log] == list(range(1, saved + 3))
    assert (
        output.read_text().count("Ray runs on n1 (2 CPUs), n2 (2 CPUs).") == 2 and "2 cpu workers" in output.read_text()
    )
    assert not alive(seen) and not list(Path("/tmp").glob(f"ray-{job}-*"))


@pytest.mark.slurm
def test_a_task_of_an_array_requeues_only_itself(daemons, tmp_path):
    """The last task has the array's own job id. Its command has stopped as it does before the time limit."""
    program = "import sys; from easyr1.cli import slurm; slurm._run = lambda *_: 138; sys.exit(slurm.main(['train']))"
    script = f'[ $SLURM_ARRAY_TASK_ID = 0 ] && exec sleep 300; exec {sys.executable} -c "{program}"'
    command = ["sbatch", "--parsable", "--array=0-1", "--requeue", "--mem=100", f"--wrap={script}"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    array = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True).strip()
    wait_for(lambda: "Restarts=1" in scontrol("show", "job", f"{array}_1"), 120)
    other = scontrol("show", "job", f"{array}_0")
    assert "JobState=RUNNING" in other and "Restarts=0" in other
