"""vLLM's sleep on a GPU: what it loses, and the memory pools that it unmaps.

In vLLM 0.32, level 2 discards all that was allocated with the model, and keeps only its registered buffers. In 0.36 it
discards only the weights. Level 1 copies everything to the host and back, which is slower, and loses nothing.
"""

import ctypes
from typing import Any

from easyr1.engines.protocol import PooledMemory

# A test spoils every tensor that level 2 would, in these families or in a model that contains them.
_SURVIVE_LEVEL_2 = {
    *("qwen2", "qwen3", "qwen3_moe", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
    *("qwen3_5", "qwen3_5_moe", "internvl", "glm4v_moe", "gemma4"),
}


def sleep_level(model_type: str) -> int:
    return 2 if model_type in _SURVIVE_LEVEL_2 else 1


def zero_stale_inputs(worker: Any) -> None:
    """Clear the inputs that level 2 discards and that vLLM reads without having written them."""
    runner = worker.model_runner
    # Qwen3-VL adds these to tokens for which it wrote none.
    for tensor in getattr(runner.get_model(), "deepstack_input_embeds", None) or ():
        tensor.data.zero_()
    # The rows that pad a CUDA graph's batch use their M-RoPE positions as indices. vLLM's V1 runner has no model_state.
    if rope := getattr(getattr(runner, "model_state", None), "rope_state", None):
        rope.positions.data.zero_()


def _pools() -> list[tuple[Any, Any]]:
    """Each `torch.cuda.MemPool` that sleep unmaps, with its allocator."""
    from vllm.device_allocator.cumem import CuMemAllocator

    by_tag = CuMemAllocator.instance.allocator_and_pools if CuMemAllocator.instance else {}
    return [entry for entries in by_tag.values() for entry in entries]


def pooled_memory() -> PooledMemory:
    segments = [segment for pool, _ in _pools() for segment in pool.snapshot()]
    return PooledMemory(sum(each["allocated_size"] for each in segments), sum(each["total_size"] for each in segments))


def never_free_pools() -> None:
    """Keep the pools alive until the process is gone. While vLLM sleeps they hold only addresses.

    Freeing one would release its memory a second time (vLLM issue 36651), and waking first needs room that the learner
    may hold. A reference in Python would not do, since the interpreter drops those as it exits.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_pools()))
