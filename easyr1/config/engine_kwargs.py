"""`worker.rollout.engine_kwargs`: the default of `max_num_seqs`, and which arguments may not be given, and why."""

import math
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from easyr1.config.schema import Config

KEY = "worker.rollout.engine_kwargs"

_FEWEST_SEQS, _MOST_SEQS = 256, 1024  # vLLM's own defaults, on a small GPU and on a large one

# Speculative methods. Those with a draft model load it from its own folder, and it is never trained.
DRAFT_MODEL_METHODS = ("draft_model", "eagle", "eagle3")
_SPECULATIVE_METHODS = ("ngram", "ngram_gpu", *DRAFT_MODEL_METHODS)

# The methods that quantize each weight as it arrives. The others expect a checkpoint that is already quantized.
_ONLINE_QUANTIZATION = (
    *("fp8", "fp8_per_tensor", "fp8_per_block", "fp8_per_channel"),
    *("mxfp8", "int8_per_channel_weight_only", "nvfp4_per_token", "online"),
)

# The key to set instead, and the arguments that come from it. Names are separated by spaces, and * is a wildcard.
_SET_FROM_KEYS = {
    "worker.actor.model.model_path": "model model_weights hf_config_path config_format revision code_revision",
    "worker.actor.model.tokenizer_path": "tokenizer tokenizer_revision",
    "worker.actor.model.trust_remote_code": "trust_remote_code",
    "worker.actor.model.override_config": "hf_overrides",
    "worker.actor.model.lora": "*lora*",
    "worker.rollout.dtype": "dtype",
    "worker.rollout.seed": "seed",
    "worker.rollout.tensor_parallel_size": "tensor_parallel_size",
    "worker.rollout.max_model_len": "max_model_len",
    "worker.rollout.max_num_batched_tokens": "max_num_batched_tokens",
    "worker.rollout.gpu_memory_utilization": "gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override",
    "worker.rollout.enforce_eager": "enforce_eager",
    "worker.rollout.enable_chunked_prefill": "enable_chunked_prefill",
    "worker.rollout.disable_log_stats": "disable_log_stats",
    "worker.rollout.temperature, top_p or top_k": "generation_config override_generation_config",
    "worker.hybrid_engine": "enable_sleep_mode",
    "trainer.n_gpus_per_node or trainer.nnodes": "data_parallel_* nnodes node_rank master_addr master_port device_ids",
    "data.override_chat_template": "chat_template",
    "data.min_pixels, data.max_pixels or data.video_fps": "mm_processor_kwargs media_io_kwargs",
    f"{KEY}.speculative_config": "spec_method spec_model spec_tokens",
}

# The reason, and the arguments that it refuses.
_BREAKING = {
    "the weight sync loads every weight, by transformers' names, into vLLM's own model on the device": (
        "load_format model_loader_extra_config use_tqdm_on_load model_impl model_class_overrides runner convert "
        "weight_transfer_config worker_cls cpu_offload_* offload_* enable_eplb eplb_config enable_elastic_ep"
    ),
    "each worker runs one rank of vLLM in its own process, and sees one GPU": (
        "distributed_executor_backend pipeline_parallel_size *_context_parallel_size disable_custom_all_reduce"
    ),
    "sleep must free vLLM's memory for the learner, and keep just what no sync restores": (
        "enable_cumem_allocator sleep_preserve_parameter_names"
    ),
    "vLLM must measure what the vision tower needs, to stay within its share of a GPU": "skip_mm_profiling",
    "a cache outside vLLM would outlive the weights that filled it": (
        "kv_transfer_config kv_offloading_* ec_transfer_config ec_manager_config"
    ),
    "a group's responses share their prompt through the prefix cache": "enable_prefix_caching",
    "vLLM must see the same prompt ids and pixels as the learner": (
        "tokenizer_mode skip_tokenizer_init tokens_only language_model_only mm_encoder_only video_pruning_* "
        "mm_device_do_normalize mm_processor_device mm_processor_cache_type io_processor_plugin"
    ),
    "tokens must be drawn from the distribution that the learner scores, and come with its log-probs": (
        "logprobs_mode logits_processors watermark_config diffusion_config disable_sliding_window "
        "enable_batch_sharded_sampling"
    ),
    "every request must be taken, in an order that does not depend on the clock": (
        "scheduling_policy scheduler_cls max_num_queued_*"
    ),
}


def max_num_seqs(config: Config) -> int:
    """The most responses that one vLLM engine decodes at once. Unless it is given, that is its part of a step's.

    vLLM's default goes by the GPU alone. But it captures a CUDA graph for every 16, and for a recurrent model it does
    not start without a cache block for each.
    """
    rollout, algorithm = config.worker.rollout, config.algorithm
    if given := rollout.engine_kwargs.get("max_num_seqs"):
        return given
    engines = max(config.engine_ranks // rollout.tensor_parallel_size, 1)
    responses = 1.25 * config.data.rollout_batch_size * rollout.n / engines  # with a margin for an uneven split
    if algorithm.partial_rollout.enable:
        responses *= algorithm.partial_rollout.oversampling
    if algorithm.online_filtering:
        responses *= 2  # as if half of the groups were kept
    wanted = max(16 * math.ceil(responses / 16), _FEWEST_SEQS)
    return min(wanted, _MOST_SEQS, rollout.max_num_batched_tokens)


def refused_engine_kwargs(config: Config) -> Iterator[str]:
    """An error for each argument that would break the run, or that another key sets."""
    for name, value in config.worker.rollout.engine_kwargs.items():
        if key := _find(name, _SET_FROM_KEYS):
            yield f"{KEY}.{name}: another key decides this. Remove it, and set {key}."
        elif reason := _find(name, _BREAKING):
            yield f"{KEY}.{name}: cannot be set, since {reason}. Remove it."
        elif name == "quantization" and value is not None and value not in _ONLINE_QUANTIZATION:
            yield (
                f"{KEY}.quantization: the weight sync sends unquantized weights, which {value!r} cannot take. "
                f"Choose one of {', '.join(_ONLINE_QUANTIZATION)}."
            )
        elif name == "speculative_config" and value is not None:
            yield from _refused_speculation(value)
        elif name == "max_num_seqs" and value is not None and not (type(value) is int and value > 0):
            yield f"{KEY}.max_num_seqs: expected a whole number above 0, got {value!r}."


def _find(name: str, table: dict[str, str]) -> str | None:
    """The first of the table's keys whose patterns match the name."""
    for key, patterns in table.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return key
    return None


def _refused_speculation(settings: Any) -> Iterator[str]:
    key = f"{KEY}.speculative_config"
    if not isinstance(settings, dict):
        yield f"{key}: expected a mapping, such as {{method: ngram, num_speculative_tokens: 3}}."
        return
    if settings.get("method") not in _SPECULATIVE_METHODS:
        yield (
            f"{key}.method: set it to one of {', '.join(_SPECULATIVE_METHODS)}. Other methods keep weights that sleep "
            "and the weight sync would lose, or draft from other requests, which makes a response depend on them."
        )
    elif settings["method"] in DRAFT_MODEL_METHODS and not settings.get("model"):
        yield f"{key}.model: is empty. Name the draft model's folder or Hub id."
    if settings.get("rejection_sample_method") == "synthetic":
        yield f"{key}.rejection_sample_method: synthetic accepts drafts whatever the policy says. Remove it."
