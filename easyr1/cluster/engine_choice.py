"""Which engine a worker gets."""

from typing import Any

import psutil
import torch

from easyr1.config.schema import Config
from easyr1.learner.fast_paths import FastPaths
from easyr1.learner.learner import Learner
from easyr1.learner.loading import attach_adapter
from easyr1.learner.offload import can_offload
from easyr1.learner.sharding import needs_fsdp
from easyr1.models.host_cache import HostCache
from easyr1.models.kernels import SDPA, built_in_kernel
from easyr1.models.prompt_format import PromptFormat
from easyr1.models.registry import takes_packed_path
from easyr1.models.source import DTYPES, end_of_sequence_ids, load_pretrained
from easyr1.models.tower import Tower
from easyr1.rollout.engine import Engine
from easyr1.rollout.plain_engine import PlainEngine
from easyr1.rollout.shared_prompt_engine import SharedPromptEngine
from easyr1.rollout.vllm_engine import VllmEngine

_HOST_MEMORY_SHARE = 0.2
_AGENT_PREFILL_BYTES = 2**30


def standalone_engine(config: Config, prompt_format: PromptFormat, device: torch.device) -> Engine:
    """One that needs no learner beside it."""
    model = config.worker.actor.model
    if config.worker.rollout.name == "vllm":
        return VllmEngine(config, prompt_format, end_of_sequence_ids(model, prompt_format.tokenizer))
    cache = HostCache(model.vision_cache_gb * 2**30) if model.freeze_vision_tower else None
    kernel = built_in_kernel(device, DTYPES[config.worker.rollout.dtype or "fp32"])
    return _with_own_model(config, prompt_format, device, cache, FastPaths(kernel, fast_tower=kernel != SDPA))


def transformers_engine(config: Config, learner: Learner) -> Engine:
    """It runs the actor's own model where that is whole, in the right dtype, and stays on the device."""
    actor, policy, device = config.worker.actor, learner.actor, learner.ranks.device
    same_dtype = config.worker.rollout.dtype == actor.fsdp.mp_param_dtype
    leaves_device = can_offload(device) and actor.offload.offload_params
    if needs_fsdp(config, actor.fsdp) or not same_dtype or leaves_device:
        cache = policy.tower.cache if policy.tower and same_dtype else None
        return _with_own_model(config, policy.format, device, cache, learner.fast_paths)
    return _embedded(config, policy.format, policy.model, policy.tower, owns_weights=False)


def _with_own_model(
    config: Config, prompt_format: PromptFormat, device: torch.device, cache: HostCache | None, fast_paths: FastPaths
) -> Engine:
    dtype = DTYPES[config.worker.rollout.dtype or "fp32"]
    model = load_pretrained(config.worker.actor.model, dtype).to(device).requires_grad_(False)
    packed = takes_packed_path(config, model.config)
    tower = attach_adapter(model, prompt_format, cache, device) if packed else None
    if tower:
        fast_paths.apply_to_adapter(tower.adapter, dtype)
    return _embedded(config, prompt_format, model, tower, owns_weights=True)


def _embedded(
    config: Config, prompt_format: PromptFormat, model: Any, tower: Tower | None, owns_weights: bool
) -> Engine:
    rollout, device = config.worker.rollout, model.device
    stop_ids = end_of_sequence_ids(config.worker.actor.model, prompt_format.tokenizer)
    if tower is None:
        return PlainEngine(model, prompt_format, stop_ids, owns_weights)

    def room() -> float:
        if device.type == "cpu":  # from the total, since batches that follow free memory would change the rounding
            return _HOST_MEMORY_SHARE * psutil.virtual_memory().total / (config.trainer.n_gpus_per_node or 1)
        free, total = torch.cuda.mem_get_info(device)
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return min(rollout.gpu_memory_utilization * total, 0.8 * (free + unused))

    # A group's episodes send the same prompt one by one, and may come back to it. Other runs ask for n at once.
    prefills = HostCache(_AGENT_PREFILL_BYTES) if config.worker.agent.enabled else None
    return SharedPromptEngine(tower, stop_ids, owns_weights, rollout.max_num_batched_tokens, room, prefills)
