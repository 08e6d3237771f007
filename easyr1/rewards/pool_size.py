"""How many processes a stateless reward gets on this machine, if the config does not say."""

import math
import os
from pathlib import Path

import psutil

_MOST_PROCESSES = 16
_MEMORY_SHARE = 0.05  # of the host's, for all of a run's rewards. Offloading and checkpoints need the rest.


def pool_size(cores: float, memory_bytes: float, process_bytes: float, pools: int = 1) -> int:
    """Half of the cores, since the engines' own loops run meanwhile. The run's `pools` share the memory equally."""
    fitting = _MEMORY_SHARE * memory_bytes / pools / process_bytes
    return max(1, int(min(cores / 2, fitting, _MOST_PROCESSES)))


def usable_cores(root: Path = Path("/")) -> float:
    """The cores that this process may use. Slurm restricts its affinity, and a container its quota of CPU time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = []
    for group in _control_groups(root, "cpu"):
        match _read_limits(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                quotas.append(quota / period)
    return min([cores, *quotas])


def usable_memory(root: Path = Path("/")) -> float:
    """The host's memory in bytes, or this job's limit if that is less."""
    groups = _control_groups(root, "memory")
    limits = [limit for group in groups for limit in _read_limits(group, "memory.max", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *limits])


def _control_groups(root: Path, controller: str) -> list[Path]:
    """The folders of this process's cgroup and of those above it, whose limits all apply."""
    memberships, groups = root / "proc/self/cgroup", []
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            own = Path(path.lstrip("/"))
            groups += [root / "sys/fs/cgroup" / controllers / folder for folder in (own, *own.parents)]
    return groups


def _read_limits(group: Path, *names: str) -> list[float]:
    """The numbers in those of these files that exist. "max" and -1 stand for no limit."""
    words = [word for name in names if os.access(group / name, os.R_OK) for word in (group / name).read_text().split()]
    return [int(word) if word.isdecimal() else math.inf for word in words]
