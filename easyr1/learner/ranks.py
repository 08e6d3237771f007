"""A worker's place among the others."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    ulysses: dist.ProcessGroup | None = None  # consecutive ranks, which share every pack

    @classmethod
    def of_this_process(cls, device: torch.device, ulysses_size: int = 1) -> "Ranks":
        if not dist.is_initialized():
            return cls(device)
        ulysses = dist.new_subgroups(ulysses_size)[0] if ulysses_size > 1 else None
        return cls(device, dist.get_rank(), dist.get_world_size(), ulysses)

    @property
    def ulysses_size(self) -> int:
        return self.ulysses.size() if self.ulysses else 1

    def mesh(self, fsdp_size: int) -> DeviceMesh:
        """FSDP's mesh. Its last dimension shards, and a first one replicates."""
        if 0 < fsdp_size < self.size:
            return init_device_mesh(self.device.type, (self.size // fsdp_size, fsdp_size), mesh_dim_names=("ddp", "fsdp"))
        return init_device_mesh(self.device.type, (self.size,), mesh_dim_names=("fsdp",))

    def maximum(self, value: int) -> int:
        if self.size == 1:
            return value
        result = torch.tensor(value, device=self.device)
        dist.all_reduce(result, dist.ReduceOp.MAX)
        return int(result)
