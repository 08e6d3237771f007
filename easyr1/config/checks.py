"""What can be told about a config from its values alone."""

import re
from collections.abc import Iterator

from easyr1.config.fields import changed_keys
from easyr1.config.schema import ESTIMATORS, LOSSES, Config

_NEED_A_GROUP = ("grpo", "dr_grpo", "grpo_passk", "rloo", "ema_grpo")


def missing_values(config: Config) -> Iterator[str]:
    if not any(config.data.train_files) and not config.trainer.val_only:
        yield "data.train_files: is empty. Name a table, a folder or a Hub dataset."
    if not any(config.data.val_files) and config.trainer.val_only:
        yield "data.val_files: is empty, but trainer.val_only needs something to validate on."
    if not config.worker.actor.model.model_path:
        yield "worker.actor.model.model_path: is empty. Name a model's folder or Hub id."
    if not config.worker.reward.reward_function:
        yield "worker.reward.reward_function: is empty. Name one as file.py:function."


def contradictions(config: Config) -> Iterator[str]:
    data, algorithm, actor, rollout = config.data, config.algorithm, config.worker.actor, config.worker.rollout
    for key, value, names in (
        ("algorithm.adv_estimator", algorithm.adv_estimator, ESTIMATORS),
        ("worker.actor.loss_type", actor.loss_type, LOSSES),
    ):
        if value == "gae":
            yield f"{key}: gae needs a critic, which this version lacks. reinforce_plus_plus is the nearest."
        elif value not in names and ".py" not in value:
            yield f"{key}: expected one of {', '.join(names)}, or file.py:function, but got {value!r}."
    if config.trainer.critic_warmup:
        yield "trainer.critic_warmup: this version has no critic to warm up. Set it to 0."
    if not config.worker.hybrid_engine:
        yield "worker.hybrid_engine: the engine always shares the actor's GPUs in this version. Set it to true."
    if data.min_pixels and data.max_pixels and data.min_pixels > data.max_pixels:
        yield f"data.min_pixels ({data.min_pixels}) is above data.max_pixels ({data.max_pixels}). Lower it."
    longest = data.max_prompt_length + longest_response(config)
    if rollout.max_model_len and rollout.max_model_len < longest:
        yield f"worker.rollout.max_model_len: a prompt and its response take up to {longest} tokens. Raise or unset it."
    if len(actor.optim.betas) != 2 or not all(0 <= beta < 1 for beta in actor.optim.betas):
        yield "worker.actor.optim.betas: expected two numbers from 0 to below 1, such as [0.9, 0.999]."
    if actor.ulysses_size > 1 and not actor.padding_free:
        yield "worker.actor.ulysses_size above 1 needs worker.actor.padding_free=true."
    try:
        re.compile(actor.model.lora.exclude_modules or "")
    except re.error as error:
        yield f"worker.actor.model.lora.exclude_modules: not a regular expression ({error})."
    if not config.trainer.val_only:
        yield from _training_contradictions(config)


def _training_contradictions(config: Config) -> Iterator[str]:
    algorithm, rollout = config.algorithm, config.worker.rollout
    prompts, mini_batch = config.data.rollout_batch_size, config.worker.actor.global_batch_size
    if prompts % mini_batch:
        yield (
            f"data.rollout_batch_size ({prompts}) is not a multiple of worker.actor.global_batch_size ({mini_batch}). "
            f"Set the second to a divisor of the first, such as {prompts}."
        )
    if rollout.n < 2 and algorithm.adv_estimator in _NEED_A_GROUP:
        yield (
            f"worker.rollout.n: algorithm.adv_estimator={algorithm.adv_estimator} compares the responses to one "
            "prompt. Set it to 2 or more."
        )
    if rollout.temperature == 0:
        yield "worker.rollout.temperature: training needs sampling. For greedy validation, use val_override_config."
    if algorithm.online_filtering and algorithm.filter_low >= algorithm.filter_high:
        yield "algorithm.filter_low must be below algorithm.filter_high, or no group is ever kept."


def longest_response(config: Config) -> int:
    return max(config.data.max_response_length, config.worker.rollout.val_override_config.max_tokens or 0)


def rank_contradictions(config: Config) -> Iterator[str]:
    """Sizes that must divide the number of workers."""
    worker, workers = config.worker, config.world_size
    count = f"{workers} {'CPU workers' if config.trainer.device == 'cpu' else 'GPUs'}"
    for key, size in (
        ("worker.rollout.tensor_parallel_size", worker.rollout.tensor_parallel_size),
        ("worker.actor.ulysses_size", worker.actor.ulysses_size),
        ("worker.actor.fsdp.fsdp_size", min(worker.actor.fsdp.fsdp_size, workers)),
        ("worker.ref.fsdp.fsdp_size", min(worker.ref.fsdp.fsdp_size, workers)),
    ):
        if size > 0 and workers % size:
            yield f"{key}: {size} does not divide the {count} (trainer.nnodes x trainer.n_gpus_per_node). Lower it."


def unused_keys(config: Config) -> list[str]:
    """Notes on keys that were set, and that the rest of the config leaves without effect."""
    algorithm, actor = config.algorithm, config.worker.actor
    custom_loss, custom_estimator = actor.loss_type not in LOSSES, algorithm.adv_estimator not in ESTIMATORS
    discounts = algorithm.adv_estimator == "reinforce_plus_plus" or custom_estimator
    cases = (
        (r"worker\.critic\..*|algorithm\.lam", True, "there is no critic"),
        (r"algorithm\.gamma", not discounts, f"{algorithm.adv_estimator} does not discount"),
        (r"algorithm\.(use_)?kl_.*|worker\.ref\..*", not config.uses_kl, "KL is off"),
        (r"worker\.ref\..*", config.uses_kl and actor.model.lora.rank, "LoRA's reference is the actor itself"),
        (r"algorithm\.kl_type", config.uses_kl and algorithm.use_kl_loss, "the KL loss has a fixed weight"),
        (r"algorithm\.kl_(horizon|target)", config.uses_kl and algorithm.kl_type == "fixed", "kl_type is fixed"),
        (r"algorithm\.filter_.*", not algorithm.online_filtering, "online_filtering is off"),
        (r"algorithm\.importance_cap", not algorithm.importance_correction, "importance_correction is off"),
        (r"worker\.actor\.tau_.*", actor.loss_type != "sapo" and not custom_loss, "the loss is not sapo"),
        (r"worker\.actor\.clip_.*", actor.loss_type == "sapo", "sapo does not clip"),
        (r"worker\.actor\.model\.lora\..*", not actor.model.lora.rank, "lora.rank is 0"),
        (r"worker\.actor\.optim\.min_lr_ratio", actor.optim.lr_scheduler_type == "constant", "the rate is constant"),
        (r"worker\.actor\.max_tokens_per_pack", not actor.dynamic_batching, "dynamic_batching is off"),
        (r".*\.fsdp\.use_orig_params", True, "FSDP2 always uses the original parameters"),
        (r".*\.fsdp\.mp_buffer_dtype", True, "rounding buffers would shift the rotary positions"),
        (r"trainer\.val_(freq|generations_to_log)", not any(config.data.val_files), "data.val_files is empty"),
    )
    notes = [no_effect(config, pattern, reason) for pattern, applies, reason in cases if applies]
    if actor.fsdp.torch_dtype in ("bf16", "fp16") and actor.optim.strategy == "adamw" and not actor.model.lora.rank:
        notes.append(
            "Half-precision weights round small updates away. Set worker.actor.optim.strategy=adamw_bf16, which "
            "carries the rounding error over, or unset worker.actor.fsdp.torch_dtype."
        )
    return [note for note in notes if note]


def no_effect(config: Config, pattern: str, reason: str) -> str | None:
    keys = [key for key in changed_keys(config) if re.fullmatch(pattern, key)]
    return f"No effect, since {reason}: {', '.join(keys)}." if keys else None
