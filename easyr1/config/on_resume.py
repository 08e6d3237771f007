"""What it means to change each key when a run is resumed. A test fails for a key that is not listed here."""

from enum import Enum


class Change(Enum):
    """What changing a key means to a resumed run. The values are the configuration reference's words."""

    HARMLESS = "Harmless"  # speed, memory, layout and logging
    EXPERIMENT = "Recorded"  # announced, and recorded with its step
    SCORES = "Recorded, new best"  # the same, and validation scores no longer compare with earlier ones
    TENSORS = "Refused"  # the stored tensors would mean something else


def _under(sections: str, names: str) -> list[str]:
    """The dotted key for each name in each section. Both are separated by spaces."""
    return [f"{section}.{name}" for section in sections.split() for name in names.split()]


_TRAINED = "worker.actor worker.critic"
_MODELS = f"{_TRAINED} worker.ref worker.teacher"
_TEACHERS = "algorithm.rlsd algorithm.sdar"

_HARMLESS = [
    *_under("data", "image_dir filter_overlong_prompts_workers mini_rollout_batch_size val_batch_size"),
    *_under("data", "on_bad_row max_bad_share max_overlong_share"),
    *_under("worker", "hybrid_engine offload_interval actor.use_torch_compile actor.compile_layers"),
    *_under(_TRAINED, "micro_batch_size_per_device_for_update micro_batch_size_per_device_for_experience"),
    *_under(_TRAINED, "max_tokens_per_pack dynamic_batching padding_free ulysses_size"),
    *_under(_TRAINED, "model.enable_gradient_checkpointing model.checkpointed_layers model.vision_cache_gb"),
    *_under(_TRAINED, "model.trust_remote_code optim.warmup_style"),  # the second shows in lr_scheduler_type
    *_under(f"{_TRAINED} worker.ref", "strategy"),
    *_under("worker.teacher", "trust_remote_code"),
    *_under("trainer", "early_stopping_patience remote_checkpoint_path log_images"),
    *_under(_MODELS, "offload.offload_params offload.offload_optimizer"),
    *_under(_MODELS, "fsdp.enable_full_shard fsdp.enable_cpu_offload fsdp.enable_rank0_init fsdp.fsdp_size"),
    *_under(_MODELS, "fsdp.use_orig_params fsdp.mp_buffer_dtype"),
    *_under("worker.rollout", "gpu_memory_utilization max_num_batched_tokens max_logprob_gap engine_num"),
    *_under("worker.rollout", "tensor_parallel_size enforce_eager enable_chunked_prefill max_model_len"),
    *_under("worker.rollout", "disable_log_stats disable_tqdm"),
    *_under("worker.reward", "num_cpus groups_per_call timeout max_failure_share"),
    *_under("worker.agent", "max_timeout max_retry_times runner_per_model episodes_per_runner"),
    *_under("synchronizer", "sync_method sync_timeout"),
    *_under("trainer", "project_name experiment_name logger device nnodes n_gpus_per_node collective_timeout"),
    *_under("trainer", "max_restarts max_try_make_batch val_freq val_before_train val_only val_generations_to_log"),
    *_under("trainer", "dump_rollouts save_freq save_every_minutes save_limit save_model_only export_every_save"),
    *_under("trainer", "save_checkpoint_path load_checkpoint_path find_last_checkpoint profile_steps ray_timeline"),
]
_EXPERIMENT = [
    *_under("data", "train_files rollout_batch_size train_batch_size shuffle seed"),
    *_under("algorithm", "adv_estimator gamma lam entropy_coef importance_correction importance_cap"),
    *_under("algorithm", "disable_kl use_kl_loss kl_penalty kl_coef kl_type kl_horizon kl_target"),
    *_under("algorithm", "online_filtering filter_key filter_low filter_high"),
    *_under("algorithm", "ratio_mask_low ratio_mask_high old_log_probs mask_truncated distill.reward_coef"),
    *_under(_TRAINED, "model.freeze_parameters optim.vision_lr"),
    *_under("worker", "teacher.model_path reward.normalize"),
    *_under("algorithm.partial_rollout", "enable max_age oversampling"),
    *_under("algorithm.skip_tied", "enable retry_chance min_retry_chance"),
    *_under("algorithm.multi_step", "baseline invalid_action_penalty enable_step_norm"),
    *_under(_TEACHERS, "enable skills_dir skill_all hint_template"),
    *_under("algorithm", "rlsd.rlsd_lambda rlsd.clip_eps rlsd.warmdown_steps sdar.sdar_coef sdar.gate_beta"),
    *_under("algorithm.webrl", "beta lam success_threshold proposer proposer_kwargs value_low value_high"),
    *_under("algorithm.webrl", "replay_files replay_size replay_ratio replay_low replay_high"),
    *_under(_TRAINED, "global_batch_size max_grad_norm loss_avg_mode ppo_epochs model.freeze_vision_tower"),
    *_under(_TRAINED, "optim.lr optim.betas optim.weight_decay optim.strategy optim.lr_scheduler_type"),
    *_under(_TRAINED, "optim.lr_warmup_ratio optim.lr_warmup_steps optim.min_lr_ratio"),
    *_under(_MODELS, "fsdp.torch_dtype fsdp.mp_param_dtype fsdp.mp_reduce_dtype"),
    *_under("worker.actor", "loss_type clip_ratio_low clip_ratio_high clip_ratio_dual tau_positive tau_negative"),
    # Another base model is refused apart, unless the checkpoint is named: see `training/resuming.py`.
    *_under("worker", "actor.model.model_path critic.cliprange_value rollout.name rollout.dtype rollout.engine_kwargs"),
    *_under("worker.rollout", "n seed val_override_config.n val_override_config.seed"),  # the mean stays comparable
    *_under("synchronizer", "sync_interval sync_offset sync_style"),
    *_under("trainer", "total_epochs max_steps critic_warmup"),
]
_SCORES = [
    *_under("data", "val_files prompt_key answer_key image_key video_key row_transform reward_only_columns"),
    *_under("algorithm", "method"),
    *_under("trainer", "best_metric best_mode"),
    *_under("worker", "rollout.stop reward.functions reward.load_media"),
    *_under(
        "data",
        "response_key system_prompt format_prompt override_chat_template chat_template_kwargs control_tokens_as_text",
    ),
    *_under("data", "max_prompt_length max_response_length filter_overlong_prompts"),
    *_under("data", "min_pixels max_pixels resize_size video_fps video_max_frames video_max_tokens"),
    *_under("worker.rollout worker.rollout.val_override_config", "temperature top_p top_k ignore_eos"),
    *_under("worker.rollout", "limit_images val_override_config.max_tokens"),
    *_under("worker.reward", "reward_function reward_function_kwargs reward_type convention skip_special_tokens"),
    *_under("worker.agent", "environment workflow kwargs history max_turns tool_call_parser reasoning_parser"),
]
_TENSORS = [
    *_under(_TRAINED, "model.tokenizer_path model.override_config"),
    *_under(_TRAINED, "model.lora.rank model.lora.alpha model.lora.target_modules model.lora.exclude_modules"),
    "worker.critic.model.model_path",
]

# Harmless, but for partial rollouts: there, which draws are in flight decides which ones a step trains on.
LIMIT_DRAWS = ("data.mini_rollout_batch_size", "trainer.max_try_make_batch")

# The last parts of keys that name files. A file may move, so these are compared by what they hold.
SCRIPT_KEYS = ("row_transform", "adv_estimator", "loss_type", "proposer", "reward_function", "environment", "workflow")
FILE_KEYS = ("format_prompt", "override_chat_template", "hint_template", "skills_dir", "replay_files")

CHANGE_OF: dict[str, Change] = {
    **dict.fromkeys(_HARMLESS, Change.HARMLESS),
    **dict.fromkeys(_EXPERIMENT, Change.EXPERIMENT),
    **dict.fromkeys(_SCORES, Change.SCORES),
    **dict.fromkeys(_TENSORS, Change.TENSORS),
}
