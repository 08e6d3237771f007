"""Warnings about a config that can run: keys without effect, and settings that seldom do what was meant."""

import re
from collections.abc import Collection, Iterator

from easyr1.config.checks import trained_models
from easyr1.config.fields import changed_keys
from easyr1.config.schema import CRITIC_ESTIMATORS, ESTIMATORS, LOSSES, Config, TrainedModelConfig

_NO_EFFECT = "No effect, since"
_VALIDATION_KEYS = (
    r"trainer\.(val_freq|val_generations_to_log|best_.*)|data\.val_batch_size|.*\.val_override_config\..*"
)
Case = tuple[str, object, str]  # a pattern of keys, whether they have no effect, and why
_DIVIDE_BY_DEVIATION = ("grpo", "grpo_passk", "ema_grpo", "multi_step_grpo")


def unused_keys(config: Config) -> list[str]:
    """A warning for each group of keys that were set, but that the rest of the config leaves without effect."""
    notes: list[str] = []
    ignored: set[str] = set()  # a key that the method ignores needs no second reason
    for pattern, applies, reason in _unused_by_method(config):
        if applies and (note := no_effect(config, pattern, reason, ignored)):
            notes.append(note)
            ignored.update(keys_in(note))
    for pattern, applies, reason in _unused_by_settings(config):
        if applies and (note := no_effect(config, pattern, reason, ignored)):
            notes.append(note)
    return notes


def _unused_by_method(config: Config) -> list[Case]:
    sft, ignores_reward = not config.trains_on_samples, not config.learns_from_reward
    of_sampling = r"algorithm\.(?!method).*|synchronizer\..*|data\.(train|mini_rollout)_batch_size"
    of_sampling += r"|worker\.(hybrid_engine|(ref|critic)\..*|actor\.(loss_type|clip_.*|tau_.*))"
    return [
        (of_sampling, sft, "algorithm.method is sft"),
        (r"worker\.(rollout|reward|agent)\..*|trainer\.dump_rollouts", not config.generates, "nothing is generated"),
        (r"data\.response_key", not sft, "algorithm.method is not sft"),
        (r"worker\.teacher\..*|algorithm\.distill\..*", not config.uses_teacher, "algorithm.method is not distill"),
        (r"worker\.teacher\.offload\.offload_optimizer", True, "the teacher has no optimizer"),
        (r"algorithm\.adv_estimator", ignores_reward, "algorithm.distill.reward_coef is 0"),
    ]


def _unused_by_settings(config: Config) -> list[Case]:
    algorithm, actor = config.algorithm, config.worker.actor
    custom_loss, custom_estimator = actor.loss_type not in LOSSES, algorithm.adv_estimator not in ESTIMATORS
    discounts = algorithm.adv_estimator in ("gae", "reinforce_plus_plus") or custom_estimator
    webrl, has_critic = algorithm.adv_estimator == "webrl", algorithm.adv_estimator in CRITIC_ESTIMATORS
    agent, scored = config.worker.agent, config.worker.reward.is_set
    from_engine = algorithm.old_log_probs == "engine"
    return [
        (r"synchronizer\..*|worker\.rollout\.engine_num", config.worker.hybrid_engine, "worker.hybrid_engine is true"),
        (r"worker\.agent\..*", not agent.enabled, "there is no environment or workflow"),
        (r"worker\.agent\.history", agent.workflow, "a workflow builds its own prompts"),
        (r"worker\.agent\.tool_call_parser", agent.environment, "an environment parses its own actions"),
        (
            r"worker\.reward\.(reward_.*|num_cpus|groups_per_call|timeout)",
            agent.enabled and not scored,
            "the agent gives the reward",
        ),
        (r"algorithm\.multi_step\..*", algorithm.adv_estimator != "multi_step_grpo", "the estimator is another"),
        (r"algorithm\.rlsd\..*", not algorithm.rlsd.enable, "rlsd.enable is false"),
        (r"algorithm\.sdar\..*", not algorithm.sdar.enable, "sdar.enable is false"),
        (r".*\.skill_all", not (algorithm.rlsd.skills_dir or algorithm.sdar.skills_dir), "there is no skills_dir"),
        (r"worker\.critic\..*", not has_critic, "there is no critic"),
        (r"algorithm\.lam|trainer\.critic_warmup", algorithm.adv_estimator != "gae", "the estimator is not gae"),
        (r"algorithm\.webrl\..*", not webrl, "the estimator is not webrl"),
        (r".*\.(clip_ratio_.*|cliprange_value|critic\.loss_avg_mode)", webrl, "webrl has losses of its own"),
        (r"algorithm\.gamma", not discounts, f"{algorithm.adv_estimator} does not discount"),
        (r"algorithm\.(use_)?kl_.*|worker\.ref\..*", not config.uses_kl, "KL is off"),
        (r"worker\.ref\..*", config.uses_kl and actor.model.lora.rank, "LoRA's reference is the actor itself"),
        (r"algorithm\.kl_type", config.uses_kl and algorithm.use_kl_loss, "the KL loss has a fixed weight"),
        (r"algorithm\.kl_(horizon|target)", config.uses_kl and algorithm.kl_type == "fixed", "kl_type is fixed"),
        (r"algorithm\.filter_.*", not algorithm.online_filtering, "online_filtering is off"),
        (r"algorithm\.importance_.*", from_engine, "with old_log_probs=engine the policy ratio is the correction"),
        (r"algorithm\.partial_rollout\..*", not algorithm.partial_rollout.enable, "partial_rollout.enable is false"),
        (r"algorithm\.skip_tied\..*", not algorithm.skip_tied.enable, "skip_tied.enable is false"),
        (r"worker\.actor\.tau_.*", actor.loss_type != "sapo" and not custom_loss, "the loss is not sapo"),
        (r"worker\.actor\.clip_.*", actor.loss_type == "sapo", "sapo does not clip"),
        (r"worker\.actor\.compile_layers", config.compiles_layers and not actor.padding_free, "padding_free is off"),
        *(case for role, model in trained_models(config).items() for case in _unused_of_model(role, model)),
        (r"worker\.offload_interval", not config.asks_for_offloading, "no `offload` key is true"),
        (r".*\.offload\..*", config.offload_interval == "never", "worker.offload_interval is never"),
        (r".*\.fsdp\.use_orig_params", True, "FSDP2 always uses the original parameters"),
        (r".*\.fsdp\.mp_buffer_dtype", True, "rounding buffers would shift the rotary positions"),
        (_VALIDATION_KEYS, not any(config.data.val_files), "data.val_files is empty"),
        (r"trainer\.log_images", "wandb" not in config.trainer.logger, "wandb is not among trainer.logger"),
        (r"trainer\.log_images", not config.trainer.val_generations_to_log, "val_generations_to_log is 0"),
        (r"trainer\.total_epochs", config.trainer.max_steps, "trainer.max_steps is set"),
    ]


def _unused_of_model(role: str, settings: TrainedModelConfig) -> Iterator[Case]:
    """The cases of `unused_keys` that the actor and the critic share."""
    model, optim = settings.model, settings.optim
    trains_tower = not model.freeze_vision_tower and not model.lora.rank  # an adapter may leave the tower out
    for pattern, applies, reason in (
        # A base config sets `exclude_modules` for whichever run gives it a rank.
        (r"model\.lora\.(?!exclude_modules).*", not model.lora.rank, "lora.rank is 0"),
        (r"model\.checkpointed_layers", not model.enable_gradient_checkpointing, "gradient checkpointing is off"),
        (r"model\.vision_cache_gb", trains_tower, "freeze_vision_tower is false"),
        (r"model\.vision_cache_gb", not trains_tower and not settings.padding_free, "padding_free is off"),
        (r"optim\.vision_lr", model.freeze_vision_tower, "freeze_vision_tower is true"),
        (r"optim\.min_lr_ratio", optim.lr_scheduler_type == "constant", "the rate is constant"),
        (r"optim\.lr_warmup_ratio", optim.lr_warmup_steps is not None, "lr_warmup_steps is set"),
        (r"max_tokens_per_pack", not settings.dynamic_batching, "dynamic_batching is off"),
        (
            r"micro_batch_size_.*",
            settings.dynamic_batching and settings.max_tokens_per_pack,
            "max_tokens_per_pack is set",
        ),
    ):
        yield rf"worker\.{role}\.{pattern}", applies, reason


def doubtful_settings(config: Config) -> Iterator[str]:
    """A warning for each setting that the config spells out, and that is probably a mistake. It runs as given."""
    algorithm, actor = config.algorithm, config.worker.actor
    is_corrected = config.corrects_for_engine or algorithm.old_log_probs == "engine"
    if not is_corrected and (note := no_effect(config, r"algorithm\.importance_cap", "importance_correction is off")):
        yield note
    if config.trainer.val_only:
        return
    if actor.fsdp.torch_dtype in ("bf16", "fp16") and actor.optim.strategy == "adamw" and not actor.model.lora.rank:
        yield (
            "Half-precision weights round small updates away. Set worker.actor.optim.strategy=adamw_bf16, which "
            "carries the rounding error over, or unset worker.actor.fsdp.torch_dtype."
        )
    if config.uses_kl and algorithm.use_kl_loss and algorithm.kl_penalty == "kl":
        yield (
            "As a loss, algorithm.kl_penalty=kl has an expected gradient of zero, so it does not hold the model near "
            "its reference. Set algorithm.kl_penalty=low_var_kl."
        )
    if config.uses_kl and not algorithm.use_kl_loss and algorithm.adv_estimator in _DIVIDE_BY_DEVIATION:
        yield (
            f"KL is subtracted from the reward, and {algorithm.adv_estimator} divides by the rewards' deviation. In a "
            "group whose scores tie, that scales KL noise up to full-size advantages. Set algorithm.use_kl_loss=true "
            "with algorithm.kl_penalty=low_var_kl, or algorithm.disable_kl=true."
        )
    if algorithm.partial_rollout.enable:
        batch = config.data.rollout_batch_size
        wanted = algorithm.partial_rollout.oversampling * batch
        limits = {
            "data.mini_rollout_batch_size": config.data.mini_rollout_batch_size or 0,
            "trainer.max_try_make_batch": config.trainer.max_try_make_batch * batch,
        }
        for key, limit in limits.items():
            if 0 < limit < wanted:
                yield (
                    f"{key} allows {limit} prompts, and algorithm.partial_rollout.oversampling asks for {wanted:g}. "
                    "So fewer responses can pause, or none. Raise it."
                )
    if config.data.train_batch_size and config.trains_on_samples and not config.worker.agent.enabled:
        yield "data.train_batch_size counts responses here. verl's key of that name is data.rollout_batch_size."


def no_effect(config: Config, pattern: str, reason: str, besides: Collection[str] = ()) -> str | None:
    """A warning that names the changed keys that match the pattern, or None if there are none."""
    keys = [key for key in changed_keys(config) if re.fullmatch(pattern, key) and key not in besides]
    return f"{_NO_EFFECT} {reason}: {', '.join(keys)}." if keys else None


def keys_in(note: str) -> list[str]:
    """The keys that a warning of `no_effect` names. Any other warning has none."""
    return note.rpartition(": ")[2].removesuffix(".").split(", ") if note.startswith(_NO_EFFECT) else []
