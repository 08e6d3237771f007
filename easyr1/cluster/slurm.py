"""A Ray cluster on a Slurm job's nodes, with a token and with the job's own CPUs and ports."""

import os
import re
import secrets
import select
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from easyr1.cluster.slurm_node import READY
from easyr1.messages import UserError, log

_START_SECONDS, _STOP_SECONDS = 600, 30
_OWN_HOST_NAME = "127.0.1.1"  # what Debian and Ubuntu resolve a machine's own name to


class SlurmNode(NamedTuple):
    name: str
    host: str
    cpus: int


def allocated_nodes() -> list[SlurmNode]:
    """The job's nodes. The batch script runs on the first."""
    names = scontrol("show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    hosts = [re.findall(r"NodeAddr=(\S+)", scontrol("show", "node", name))[0] for name in names]
    return [
        SlurmNode(*each) for each in zip(names, hosts, cpu_counts(os.environ["SLURM_JOB_CPUS_PER_NODE"]), strict=True)
    ]


def own_job() -> str:
    """This job's name for `scontrol`. In an array, one task's `SLURM_JOB_ID` is also the id of the whole array."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def cpu_counts(text: str) -> list[int]:
    """Each node's CPUs, from Slurm's short form: `72(x2),36` is 72, 72 and 36."""
    return [int(cpus) for cpus, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]


def scontrol(*arguments: str) -> str:
    result = subprocess.run(["scontrol", *arguments], capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"`scontrol {' '.join(arguments)}` failed: {result.stderr.strip()}")
    return result.stdout


@contextmanager
def ray_on(nodes: list[SlurmNode]) -> Iterator[dict[str, str]]:
    """Run Ray on these nodes during the block. Yields the environment in which a command joins it."""
    addresses = _addresses(nodes)
    port, client_port = _free_ports(addresses[0], 2)
    # The token travels in the environment, since anyone on a node can read a command line.
    environment = {"RAY_USAGE_STATS_ENABLED": "0", **os.environ, "RAY_ADDRESS": f"{addresses[0]}:{port}"}
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    folder = f"/tmp/ray-{os.environ['SLURM_JOB_ID']}-{secrets.token_hex(2)}"  # short, for the paths of Ray's sockets
    head = ["--head", f"--port={port}", f"--ray-client-server-port={client_port}", "--include-dashboard=false"]
    roles = [[*head, f"--temp-dir={folder}"], *[[f"--address={environment['RAY_ADDRESS']}"]] * (len(nodes) - 1)]
    with ExitStack() as stack:
        steps = []
        for node, address, role in zip(nodes, addresses, roles, strict=True):
            steps.append(stack.enter_context(_step(node, [*role, f"--node-ip-address={address}"], folder, environment)))
            if node is nodes[0]:
                _wait_until_ready(node, steps[0])
        for node, step in zip(nodes[1:], steps[1:], strict=True):
            _wait_until_ready(node, step)
        log.info(f"Ray runs on {', '.join(f'{node.name} ({node.cpus} CPUs)' for node in nodes)}.")
        yield environment


def _addresses(nodes: list[SlurmNode]) -> list[str]:
    """Each node's IP address, as the others can reach it."""
    addresses = [socket.gethostbyname(node.host) for node in nodes]
    if addresses[0] == _OWN_HOST_NAME:
        with socket.socket(type=socket.SOCK_DGRAM) as route:  # this sends nothing
            route.connect((addresses[1], 1))
            addresses[0] = route.getsockname()[0]
    return addresses


def _free_ports(address: str, count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((address, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def _step(
    node: SlurmNode, options: list[str], folder: str, environment: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """A job step that runs Ray on one node, until its standard input closes."""
    srun = ["srun", "--nodes=1", "--ntasks=1", f"--nodelist={node.name}", f"--cpus-per-task={node.cpus}"]
    # With a port of 0 the system chooses, so that two jobs can share a node.
    ports = [f"--{name}-port=0" for name in ("min-worker", "max-worker", "dashboard-agent-listen")]
    program = [sys.executable, "-m", "easyr1.cluster.slurm_node", folder, f"--num-cpus={node.cpus}", *ports, *options]
    command = [*srun, "--export=ALL", *program]
    step = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    try:
        yield step
    finally:
        try:
            step.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            step.terminate()  # srun then kills the step


def _wait_until_ready(node: SlurmNode, step: subprocess.Popen[bytes]) -> None:
    assert step.stdout is not None
    while select.select([step.stdout], [], [], _START_SECONDS)[0] and (line := step.stdout.readline()):
        if line.decode(errors="replace").strip() == READY:  # a site's prolog may print too
            return
    raise UserError(f"Ray did not start on {node.name}. Any message of its own is above.")
