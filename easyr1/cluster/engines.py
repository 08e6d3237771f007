"""Which engine a worker gets."""

import psutil
import torch

from easyr1.config.schema import Config
from easyr1.learner.learner import Learner
from easyr1.learner.loading import attach_adapter
from easyr1.learner.sharding import needs_fsdp
from easyr1.models.source import DTYPES, load_pretrained
from easyr1.rollout.engine import Engine
from easyr1.rollout.plain_engine import PlainEngine
from easyr1.rollout.shared_prompt_engine import SharedPromptEngine

_HOST_MEMORY_SHARE = 0.2


def transformers_engine(config: Config, learner: Learner, stop_ids: list[int]) -> Engine:
    """It runs the actor's own model where that is whole, in the right dtype, and stays on the device."""
    actor, rollout, policy, device = config.worker.actor, config.worker.rollout, learner.actor, learner.ranks.device
    same_dtype = rollout.dtype == actor.fsdp.mp_param_dtype
    leaves_device = device.type == "cuda" and actor.offload.offload_params
    owns_weights = needs_fsdp(config, actor.fsdp) or not same_dtype or leaves_device
    dtype = DTYPES[rollout.dtype or "fp32"]
    model = load_pretrained(actor.model, dtype).to(device).requires_grad_(False) if owns_weights else policy.model
    if policy.tower is None:
        return PlainEngine(model, policy.format, stop_ids, owns_weights)

    def room() -> float:
        if device.type == "cpu":  # from the total, since batches that follow free memory would change the rounding
            return _HOST_MEMORY_SHARE * psutil.virtual_memory().total / (config.trainer.n_gpus_per_node or 1)
        free, total = torch.cuda.mem_get_info(device)
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return min(rollout.gpu_memory_utilization * total, 0.8 * (free + unused))

    tower = policy.tower
    if owns_weights:
        tower = attach_adapter(model, policy.format, tower.cache if same_dtype else None, device, dtype)
    return SharedPromptEngine(tower, stop_ids, owns_weights, rollout.max_num_batched_tokens, room)
