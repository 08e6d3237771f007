"""One rank: its decoder threads, its engine and its learner. The same class runs in-process and on Ray."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from easyr1.checkpoint.run_folder import require_shared
from easyr1.cluster.engines import transformers_engine
from easyr1.cluster.machine import check_shared_memory
from easyr1.cluster.stored_state import StoredState
from easyr1.config.schema import Config
from easyr1.data.prompts import RowError, build_prompt
from easyr1.learner.flops import peak_flops
from easyr1.learner.learner import BranchScores, Learner, Role, UpdateResult
from easyr1.learner.objective import Totals
from easyr1.learner.ranks import Ranks
from easyr1.messages import UserError
from easyr1.models.registry import load_format
from easyr1.models.source import DTYPES, end_of_sequence_ids
from easyr1.plugins import Plugin
from easyr1.records import Pixels, Prompt, Task, Trunk
from easyr1.rollout.engine import Completion, Engine, Request
from easyr1.rollout.vllm_engine import VllmEngine

_STEPS_PER_CALL = 32  # engine steps between the driver's looks, when every look is a remote call

_SMALLER_MODEL = "worker.actor.offload.offload_params=true and offload_optimizer=true, or more GPUs"
_MEMORY_MENDS = {
    "loading the models": f"worker.rollout.gpu_memory_utilization lower, or {_SMALLER_MODEL}",
    "the weight sync": f"worker.rollout.gpu_memory_utilization lower, or {_SMALLER_MODEL}",
    "generation": "worker.rollout.gpu_memory_utilization, max_num_batched_tokens or data.max_pixels lower",
    "scoring": "worker.actor.micro_batch_size_per_device_for_experience or max_tokens_per_pack lower",
    "the update": (
        "worker.actor.micro_batch_size_per_device_for_update or max_tokens_per_pack lower, worker.actor.ulysses_size "
        "higher, worker.actor.model.enable_gradient_checkpointing=true, or worker.actor.offload.offload_optimizer=true"
    ),
}


@dataclass(frozen=True)
class WorkerSpec:
    """All that a worker needs, with the user's files by value, since its node may lack them."""

    config: Config
    chat_template: str | None = None
    loss_plugin: Plugin | None = None
    marker: Path | None = None  # a file in the run folder, which every node must see


@contextmanager
def phase(name: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(words in str(error).lower() for words in ("out of memory", "can't allocate memory")):
            raise
        detail = ". ".join(str(error).split(". ")[:3])
        raise UserError(f"Out of memory in {name}. Try {_MEMORY_MENDS[name]}.\n({detail})") from None


class Worker:
    def __init__(self, spec: WorkerSpec, device: torch.device, store: Callable[[np.ndarray], Pixels]) -> None:
        self.config = config = spec.config
        self.device, self.store = device, store
        if spec.marker:
            require_shared(spec.marker)
        check_shared_memory(config)
        self.format = load_format(config, spec.chat_template)
        self.decoders = ThreadPoolExecutor(
            min(8, max(1, (os.cpu_count() or 1) // (config.trainer.n_gpus_per_node or 1)))
        )
        self.decoding: dict[str, Future[Prompt]] = {}
        stop_ids = end_of_sequence_ids(config.worker.actor.model, self.format.tokenizer)
        with phase("loading the models"):
            engine: Engine | None = None
            if config.worker.rollout.name == "vllm":  # first, while its share of the card is free
                engine = VllmEngine(config, self.format, stop_ids)
                engine.sleep()
            timeout = timedelta(seconds=config.trainer.collective_timeout)
            ranks = Ranks.of_this_process(device, config.worker.actor.ulysses_size, timeout)
            self.learner = Learner(config, self.format, ranks, spec.loss_plugin)
            self.engine = engine or transformers_engine(config, self.learner, stop_ids)
        # Saving runs beside training, so it needs a group of its own.
        self.stored = StoredState(self.learner, dist.new_group(backend="gloo") if dist.is_initialized() else None)

    def prefetch(self, tasks: list[Task]) -> None:
        """Start decoding these tasks, and forget any others."""
        started = {task.id: self.decoding.pop(task.id) for task in tasks if task.id in self.decoding}
        for future in self.decoding.values():
            future.cancel()
        self.decoding = started
        for task in tasks:
            if task.id not in started:
                started[task.id] = self.decoders.submit(build_prompt, task, self.format, self.store)

    def prepare(self, tasks: list[Task]) -> list[Prompt | RowError]:
        self.prefetch(tasks)
        futures, self.decoding = [self.decoding[task.id] for task in tasks], {}
        return [error if isinstance(error := each.exception(), RowError) else each.result() for each in futures]

    def sync(self, version: int) -> None:
        """Give the engine the actor's weights. All ranks call it together."""
        with phase("the weight sync"):
            weights = self.learner.weights.stream(DTYPES[self.config.worker.rollout.dtype or "fp32"])
            self.engine.wake(weights, version, after_sync=self.learner.offload)

    def submit(self, requests: list[Request]) -> None:
        for request in requests:
            self.engine.submit(request)

    def advance(self) -> list[Completion]:
        """A fixed number of steps, not a time, so that tensor-parallel ranks stay in step."""
        completions = []
        with phase("generation"):
            for _ in range(_STEPS_PER_CALL if self.config.world_size > 1 else 1):
                if self.engine.busy:
                    completions += self.engine.step()
        return completions

    def abort(self) -> None:
        self.engine.abort()

    def evaluate(self, trunks: list[Trunk], role: Role) -> BranchScores:
        self.engine.sleep()
        with phase("scoring"):
            return self.learner.evaluate(trunks, role)

    def update(self, trunks: list[Trunk], totals: Totals, lr: float, profile: bool) -> UpdateResult:
        self.engine.sleep()
        with phase("the update"), self._profiler() if profile else nullcontext():
            return self.learner.update(trunks, totals, lr)

    def _profiler(self) -> torch.profiler.profile:
        folder = Path(self.config.run_folder) / "profiles"
        folder.mkdir(exist_ok=True)
        file = folder / f"update_{time.time_ns() // 10**6}_rank_{self.learner.ranks.rank}.json.gz"
        return torch.profiler.profile(on_trace_ready=lambda trace: trace.export_chrome_trace(str(file)))

    def usage(self) -> dict[str, float]:
        """Peak memory since the last call, and the device's peak rate if it is known."""
        if self.device.type != "cuda":
            return {}
        usage = {
            "max_memory_allocated_gb": torch.cuda.max_memory_allocated() / 2**30,
            "max_memory_reserved_gb": torch.cuda.max_memory_reserved() / 2**30,
        }
        torch.cuda.reset_peak_memory_stats()
        return usage | ({"peak_flops": peak} if (peak := peak_flops(self.device)) else {})

    def close(self) -> None:
        self.decoders.shutdown(wait=False, cancel_futures=True)
        self.engine.close()
