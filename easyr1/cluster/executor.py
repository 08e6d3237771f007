"""Calling the workers' methods, wherever the workers are."""

import operator
from collections.abc import Sequence
from typing import Any, Protocol

import torch.distributed as dist

from easyr1.cluster.machine import LOOPBACK, claim_device, join_ranks, open_meeting
from easyr1.cluster.worker import Worker, WorkerSpec
from easyr1.learner.sharding import needs_fsdp
from easyr1.messages import UserError
from easyr1.records import LocalPixels


class WorkerLost(UserError):
    """A worker died or stopped answering. New workers can go on from a checkpoint."""


class Executor(Protocol):
    broken: bool  # a call failed, and other ranks may still wait for it in a collective

    def start(self, rank: int, method: str, *arguments: Any) -> Any:
        """Begin a call. `method` may be dotted."""

    def results(self, calls: Sequence[Any]) -> list[Any]:
        """Wait for all of them, and raise as soon as one fails."""

    def first_done(self, calls: Sequence[Any]) -> int:
        """For short calls only: if none ends within the collective timeout, their workers count as lost."""

    def close(self) -> None: ...


class InProcess:
    """One worker in the calling process, so that pdb and profilers work."""

    broken = False

    def __init__(self, spec: WorkerSpec) -> None:
        config, worker = spec.config, spec.config.worker
        device = claim_device(config)
        sharded = needs_fsdp(config, worker.actor.fsdp) or (config.uses_kl and needs_fsdp(config, worker.ref.fsdp))
        self._store = None
        if (sharded or worker.rollout.name == "vllm") and not dist.is_initialized():
            meeting, self._store = open_meeting(LOOPBACK)
            join_ranks(config, 0, meeting)
        self.worker = Worker(spec, device, LocalPixels)

    def start(self, rank: int, method: str, *arguments: Any) -> Any:
        return operator.attrgetter(method)(self.worker)(*arguments)

    def results(self, calls: Sequence[Any]) -> list[Any]:
        return list(calls)

    def first_done(self, calls: Sequence[Any]) -> int:
        return 0

    def close(self) -> None:
        self.worker.close()
        if self._store is not None and dist.is_initialized():
            dist.destroy_process_group()
