"""Collectives on each group that the run will make: their values, their bandwidth and their transport."""

import os
import re
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from easyr1.cluster.collectives import checked_all_gather
from easyr1.config.schema import Config
from easyr1.messages import UserError

_ELEMENTS = {"cuda": 2**24, "cpu": 2**18}  # from each rank


def log_transports() -> None:
    """Runs on a worker, before its first collective. NCCL tells how it connects two ranks in its log alone."""
    log_file = Path(tempfile.gettempdir(), f"easyr1-nccl-{os.getpid()}.log")
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(log_file))


def transports_in(nccl_log: str) -> set[str]:
    """The transports in lines such as `Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0`."""
    return set(re.findall(r" via ((?:P2P|SHM|NET)(?:/[A-Za-z]\w*)?)", nccl_log))


def read_transports(config: Config) -> set[str]:
    """Runs on a worker, after its collectives."""
    if config.trainer.device == "cpu":
        return {f"gloo over TCP on {os.environ.get('GLOO_SOCKET_IFNAME', 'the host name')}"}
    log_file = Path(os.environ["NCCL_DEBUG_FILE"])
    found = transports_in(log_file.read_text(errors="replace")) if log_file.exists() else set()
    log_file.unlink(missing_ok=True)
    return found


def try_groups(config: Config, groups: list[list[int]]) -> float | None:
    """Runs on every worker. Returns the bytes per second that this rank received, or None if it is in no group."""
    device = torch.device(config.trainer.device)
    group: Any = dist.new_subgroups_by_enumeration(groups, timedelta(seconds=config.trainer.collective_timeout))[0]
    if group is None or not any(dist.get_rank() in members for members in groups):
        return None
    size, rank, elements = group.size(), group.rank(), _ELEMENTS[device.type]
    checked_all_gather(device, group)  # this one connects

    numbers = torch.arange(size, dtype=torch.float32, device=device)
    total, exchanged = numbers + rank, torch.empty_like(numbers)
    dist.all_reduce(total, group=group)
    dist.all_to_all_single(exchanged, numbers + size * rank, group=group)
    if not torch.equal(total, size * numbers + numbers.sum()) or not torch.equal(exchanged, size * numbers + rank):
        raise UserError("An all-reduce or an all-to-all gave wrong values. Try NCCL_P2P_DISABLE=1, or another machine.")
    return 4 * elements * (size - 1) / min(checked_all_gather(device, group, elements) for _ in range(3))
