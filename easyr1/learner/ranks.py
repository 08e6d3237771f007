"""A rank's place in the learners' process group."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

_LONGEST_LOAD = timedelta(hours=6)


def wait_while_others_load() -> None:
    """A barrier outside the collective timeout, for ranks that are downloading or reading a model."""
    if dist.is_initialized() and dist.get_world_size() > 1 and "gloo" in dist.get_backend():
        group: Any = dist.new_group(backend="gloo", timeout=_LONGEST_LOAD)
        dist.barrier(group)
        dist.destroy_process_group(group)


@dataclass(frozen=True)
class Ranks:
    """This rank's device and number, and the groups that it is in."""

    device: torch.device
    rank: int = 0
    size: int = 1
    ulysses: dist.ProcessGroup | None = None  # consecutive ranks, which share every pack
    timeout: timedelta | None = None  # new groups do not inherit the default group's

    @classmethod
    def of_this_process(cls, device: torch.device, ulysses_size: int, timeout: timedelta) -> "Ranks":
        if not dist.is_initialized():
            return cls(device)
        ulysses = dist.new_subgroups(ulysses_size, timeout=timeout)[0] if ulysses_size > 1 else None
        return cls(device, dist.get_rank(), dist.get_world_size(), ulysses, timeout)

    @property
    def ulysses_size(self) -> int:
        return self.ulysses.size() if self.ulysses else 1

    def mesh(self, fsdp_size: int) -> DeviceMesh:
        """FSDP's mesh. Its last dimension shards, and a first one replicates."""
        if not 0 < fsdp_size < self.size:
            group: Any = dist.new_group(timeout=self.timeout)
            return DeviceMesh.from_group(group, self.device.type, mesh_dim_names=("fsdp",))
        grid = torch.arange(self.size).view(-1, fsdp_size)
        groups: Any = [dist.new_subgroups_by_enumeration(rows.tolist(), self.timeout)[0] for rows in (grid.T, grid)]
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=("ddp", "fsdp"))

    def maximum(self, value: int) -> int:
        """The largest value of any rank. It is a collective."""
        if self.size == 1:
            return value
        result = torch.tensor(value, device=self.device)
        dist.all_reduce(result, dist.ReduceOp.MAX)
        return int(result)
