"""Every key. The configuration reference in the docs is generated from this file."""

import copy
import sys
from dataclasses import dataclass, field
from typing import Any, Literal

Dtype = Literal["fp32", "bf16", "fp16"]
LoggerName = Literal["console", "file", "wandb", "tensorboard", "mlflow", "swanlab"]
Auto = Literal["auto"]
Offloaded = Literal["params", "optimizer"]

ESTIMATORS = (
    "grpo",
    "dr_grpo",
    "grpo_passk",
    "rloo",
    "remax",
    "reinforce_plus_plus",
    "ema_grpo",
    "multi_step_grpo",
    "gae",
    "webrl",
)
LOSSES = ("default", "gspo", "gspo_token", "cispo", "sapo")


def key(default: Any, doc: str, **bounds: float) -> Any:
    """A key with its description, and its bounds as `least`, `above` or `most`."""
    return field(default_factory=lambda: copy.deepcopy(default), metadata={"doc": doc, **bounds})


@dataclass
class DataConfig:
    train_files: list[str] = key([], "Files, folders or Hub ids (`id:subset@split`). One needs no list. Required.")
    val_files: list[str] | dict[str, str] = key([], "Validation sets, each reported apart. A mapping names them.")
    prompt_key: str = key("prompt", "Column with the prompt: a string or chat messages. `a.b` is a nested one.")
    answer_key: str = key("answer", "Column that the reward gets as `ground_truth`.")
    image_key: str = key("images", "Column with one image per `<image>` marker.")
    video_key: str = key("videos", "Column with one video, or list of frames, per `<video>` marker.")
    image_dir: str | None = key(None, "Folder that relative image and video paths start from.")
    format_prompt: str | None = key(None, "Jinja file that wraps the prompt. It sees `content` and every column.")
    override_chat_template: str | None = key(None, "Jinja file that replaces the model's chat template.")
    control_tokens_as_text: bool | None = key(
        None,
        "Encode the chat template's turn tokens as text where a row, a tool or an agent wrote them. Default: true, "
        "or what the resumed checkpoint had.",
    )
    row_transform: str | None = key(None, "`file.py:fn` that rewrites each row before it is read.")
    max_prompt_length: int = key(512, "Tokens in a prompt, media included.", least=1)
    max_response_length: int = key(512, "Tokens in a response.", least=1)
    filter_overlong_prompts: bool = key(True, "Drop longer prompts. If false, their text is shortened.")
    filter_overlong_prompts_workers: int = key(16, "Most parallel readers in the scan before step 1.", least=1)
    rollout_batch_size: int = key(512, "Prompts per step.", least=1)
    train_batch_size: int | None = key(None, "Turns per step, in whole groups. It beats the prompts per step.", least=1)
    mini_rollout_batch_size: int | None = key(None, "Most prompts per generation round.", least=1)
    val_batch_size: int = key(-1, "Validation prompts in memory at once. -1: as many as a training step has.", least=-1)
    shuffle: bool = key(True, "Shuffle the training rows in each epoch.")
    seed: int = key(1, "Seed of the shuffle and of LoRA's initial weights.", least=0)
    min_pixels: int | None = key(262144, "Smaller images and frames are scaled up to this area.", least=1)
    max_pixels: int | None = key(4194304, "Larger images and frames are scaled down to this area.", least=1)
    resize_size: int | None = key(None, "Scale the shorter side to this, before the pixel limits.", least=1)
    video_fps: float = key(2.0, "Frames taken per second of video.", above=0)
    video_max_frames: int = key(768, "Longer clips are thinned evenly to this many frames.", least=1)
    video_max_tokens: int | None = key(None, "Clips are thinned to this many tokens, and to fit the prompt.", least=1)
    on_bad_row: Literal["error", "skip"] = key("error", "What to do about rows found faulty before step 1.")
    max_bad_share: float = key(0.1, "Stop when more than this share of recent rows fails to load.", least=0, most=1)


@dataclass
class MultiStepConfig:
    baseline: Literal["episode", "turn"] = key("episode", "What has one vote in a group's mean and deviation.")
    invalid_action_penalty: float = key(0.0, "Taken off the score for each invalid action.", least=0)
    enable_step_norm: bool = key(False, "Divide an episode's advantage by its number of turns.")


@dataclass
class TeacherConfig:
    enable: bool = key(False, "Learn from the actor itself, as it scores the responses after reading a hint.")
    skills_dir: str | None = key(None, "The hint: a folder of Markdown files and their `skill_mapping.json`.")
    skill_all: bool = key(False, "Show every skill, not only the general ones and the task type's.")
    hint_template: str | None = key(None, "The hint: a Jinja file that sees every column of the row.")


@dataclass
class RlsdConfig(TeacherConfig):
    rlsd_lambda: float = key(0.5, "Share of the advantage that the teacher reweights, at first.", least=0, most=1)
    clip_eps: float = key(0.2, "The weight is clipped at 1 plus or minus this.", least=0, most=1)
    warmdown_steps: int = key(50, "Steps over which the share falls to zero. 0: it stays.", least=0)


@dataclass
class SdarConfig(TeacherConfig):
    sdar_coef: float = key(0.1, "Weight of the distillation term.", least=0)
    gate_beta: float = key(5.0, "Sharpness of its gate.", least=0)


@dataclass
class WebRlConfig:
    beta: float = key(0.5, "The policy moves toward its start times exp(advantage / beta).", above=0)
    lam: float = key(
        0.5, "Weight of the next step's value in the advantage. The outcome has the rest.", least=0, most=1
    )
    success_threshold: float = key(0.5, "An episode succeeded if its reward is at least this.")
    replay_files: list[str] = key([], "JSONL files of successful trajectories that the replay buffer starts from.")
    replay_size: int = key(100000, "Steps in the buffer. The oldest trajectories go first.", least=0)
    replay_ratio: float = key(2.0, "Most replayed steps per fresh one.", least=0)
    replay_low: float = key(0.5, "A step is replayed if the actor's confidence in it is above this.", least=0, most=1)
    replay_high: float = key(0.95, "And at most this.", least=0, most=1)
    proposer: str | None = key(None, "`file.py:fn` that makes new rows from the last phase's failures.")
    proposer_kwargs: dict[str, Any] = key({}, "Keyword arguments for it.")
    value_low: float = key(0.05, "A new row stays if the critic values its start at this or more.", least=0, most=1)
    value_high: float = key(0.75, "And at most this.", least=0, most=1)


@dataclass
class AlgorithmConfig:
    adv_estimator: str = key("grpo", f"One of {', '.join(ESTIMATORS)}, or `file.py:fn`.")
    gamma: float = key(1.0, "Discount per token, for `gae` and `reinforce_plus_plus`.", least=0, most=1)
    lam: float = key(1.0, "GAE's lambda.", least=0, most=1)
    disable_kl: bool = key(False, "No reference model and no KL of either kind.")
    use_kl_loss: bool = key(False, "Add KL to the loss instead of subtracting it from the reward.")
    kl_penalty: Literal["kl", "abs", "mse", "low_var_kl", "full"] = key("kl", "The form of the KL term.")
    kl_coef: float = key(1e-3, "Weight of the KL term.", least=0)
    kl_type: Literal["fixed", "adaptive"] = key("fixed", "`adaptive` steers the weight toward `kl_target`.")
    kl_horizon: float = key(10000.0, "Responses over which the adaptive weight reacts.", above=0)
    kl_target: float = key(0.1, "KL that the adaptive weight aims at.", above=0)
    entropy_coef: float = key(0.0, "Weight of an entropy bonus.")
    importance_correction: bool = key(False, "Weight each token by its learner-to-engine probability ratio.")
    importance_cap: float = key(2.0, "Where that ratio is truncated.", above=0)
    online_filtering: bool = key(False, "Train only on groups whose mean score lies strictly between the bounds.")
    filter_key: str = key("overall", "The score that filtering reads.")
    filter_low: float = key(0.01, "Lower bound of the filter.")
    filter_high: float = key(0.99, "Upper bound of the filter.")
    multi_step: MultiStepConfig = field(default_factory=MultiStepConfig)
    rlsd: RlsdConfig = field(default_factory=RlsdConfig)
    sdar: SdarConfig = field(default_factory=SdarConfig)
    webrl: WebRlConfig = field(default_factory=WebRlConfig)


@dataclass
class LoraConfig:
    rank: int = key(0, "Rank of the adapter. 0 trains the full weights.", least=0)
    alpha: float = key(64.0, "The adapter is scaled by alpha / rank.", above=0)
    target_modules: list[str] = key(["all-linear"], "`all-linear`, or module names, listed or comma-separated.")
    exclude_modules: str | None = key(None, "Regular expression for modules that get no adapter.")


@dataclass
class ModelConfig:
    model_path: str = key("", "Folder or Hub id of the model. Required. The critic's defaults to the actor's.")
    tokenizer_path: str | None = key(None, "Tokenizer and processor, if not the model's own.")
    override_config: dict[str, Any] = key({}, "Fields of the model's `config.json` to replace.")
    enable_gradient_checkpointing: bool = key(True, "Save memory by recomputing activations. If false, no layer does.")
    checkpointed_layers: int | Auto = key(
        "auto", "Decoder layers that recompute. `auto`: as few as the GPU's memory allows, and on a CPU all.", least=0
    )
    trust_remote_code: bool = key(False, "Run Python code that comes with the model.")
    freeze_vision_tower: bool = key(False, "Do not train the vision tower and its connector.")
    vision_cache_gb: float = key(4.0, "Host memory per worker for a frozen tower's features.", least=0)
    lora: LoraConfig = field(default_factory=LoraConfig)

    @property
    def layers_to_checkpoint(self) -> int:
        """It may be more than the model has. `auto` means all of them, until a memory plan replaces it."""
        if not self.enable_gradient_checkpointing:
            return 0
        return sys.maxsize if self.checkpointed_layers == "auto" else self.checkpointed_layers


@dataclass
class OptimConfig:
    lr: float = key(1e-6, "Learning rate.", least=0)
    betas: list[float] = key([0.9, 0.999], "AdamW's two decay rates.")
    weight_decay: float = key(0.01, "AdamW's weight decay.", least=0)
    strategy: Literal["adamw", "adamw_bf16"] = key("adamw", "`adamw_bf16` keeps the optimizer's state in bf16.")
    lr_warmup_ratio: float = key(0.0, "Share of the steps spent warming up.", least=0, most=1)
    lr_warmup_steps: int | None = key(None, "Warm-up in steps. It beats the ratio.", least=0)
    lr_scheduler_type: Literal["constant", "cosine"] = key("constant", "The schedule after the warm-up.")
    warmup_style: Literal["constant", "cosine"] | None = key(None, "OneThinker's name for `lr_scheduler_type`.")
    min_lr_ratio: float | None = key(None, "Where the cosine ends, as a share of `lr`.", least=0, most=1)


@dataclass
class FsdpConfig:
    enable_full_shard: bool = key(True, "Free each layer's gathered weights after use. If false, ZeRO-2.")
    enable_cpu_offload: bool = key(False, "Keep shards, gradients and the optimizer on the CPU throughout.")
    enable_rank0_init: bool = key(True, "One rank reads the weights and sends them. If false, each reads its part.")
    use_orig_params: bool = key(False, "FSDP2 always uses the original parameters.")
    fsdp_size: int = key(-1, "Ranks that share one copy of the model. -1: all.", least=-1)
    torch_dtype: Dtype | None = key(None, "Stored weights. Default: fp32, but bf16 for the reference on a GPU.")
    mp_param_dtype: Dtype | None = key(None, "Computation. Default: bf16 on a GPU, fp32 on a CPU.")
    mp_reduce_dtype: Dtype = key("fp32", "Gradient reduction.")
    mp_buffer_dtype: Dtype = key("fp32", "Buffers stay fp32, since rounding them shifts the rotary positions.")


@dataclass
class OffloadConfig:
    offload_params: bool = key(False, "Move the weights to the CPU between phases.")
    offload_optimizer: bool = key(False, "Move the optimizer's state to the CPU between updates.")


@dataclass
class TrainedModelConfig:
    strategy: Literal["fsdp"] = key("fsdp", "FSDP2 is the only strategy.")
    global_batch_size: int = key(256, "Prompts per optimizer step. The critic's defaults to the actor's.", least=1)
    micro_batch_size_per_device_for_update: int = key(4, "Full-length sequences that fit a training pass.", least=1)
    micro_batch_size_per_device_for_experience: int = key(16, "The same, for passes without gradients.", least=1)
    max_tokens_per_pack: int | Auto | None = key(
        None,
        "Tokens per device in a pass. It overrides both micro-batch sizes. `auto` fits it to the GPU, and is the "
        "default there unless one of those is set.",
        least=1,
    )
    dynamic_batching: bool = key(True, "Fill passes by token count. If false, by number of responses.")
    padding_free: bool = key(True, "The packed, shared-prompt forward. If false, transformers' own on padded rows.")
    ulysses_size: int = key(1, "Ranks that split each sequence.", least=1)
    max_grad_norm: float = key(1.0, "Gradient clipping.", above=0)
    loss_avg_mode: Literal["token", "seq", "constant"] = key(
        "token", "Mean over tokens, mean of each response's mean, or Dr. GRPO's sum over a constant length."
    )
    ppo_epochs: int = key(1, "Passes over each step's responses.", least=1)
    model: ModelConfig = field(default_factory=ModelConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    fsdp: FsdpConfig = field(default_factory=FsdpConfig)
    offload: OffloadConfig = field(default_factory=OffloadConfig)


@dataclass
class ActorConfig(TrainedModelConfig):
    loss_type: str = key("default", f"One of {', '.join(LOSSES)}, or `file.py:fn`.")
    clip_ratio_low: float = key(0.2, "The ratio is clipped at 1 minus this.", least=0, most=1)
    clip_ratio_high: float = key(0.3, "The ratio is clipped at 1 plus this.", least=0)
    clip_ratio_dual: float = key(3.0, "Cap on the ratio where the advantage is negative.", above=1)
    tau_positive: float = key(1.0, "SAPO's temperature for positive advantages.", above=0)
    tau_negative: float = key(1.05, "SAPO's temperature for negative advantages.", above=0)
    use_torch_compile: bool = key(True, "On a GPU, compile the parts that gain from it.")
    compile_layers: bool | Auto = key(
        "auto",
        "Compile each decoder layer and vision block, the critic's too. `auto`: on a GPU, with `use_torch_compile`.",
    )


@dataclass
class CriticConfig(TrainedModelConfig):
    cliprange_value: float = key(0.5, "Clipping of the value loss.", least=0)


@dataclass
class RefConfig:
    strategy: Literal["fsdp"] = key("fsdp", "FSDP2 is the only strategy.")
    fsdp: FsdpConfig = field(default_factory=FsdpConfig)
    offload: OffloadConfig = field(default_factory=OffloadConfig)


@dataclass
class SamplingOverrides:
    n: int | None = key(None, "Responses per validation prompt.", least=1)
    temperature: float | None = key(None, "0 is greedy.", least=0)
    top_p: float | None = key(None, "As for training, if unset.", above=0, most=1)
    top_k: int | None = key(None, "As for training, if unset.", least=-1)
    seed: int | None = key(None, "As for training, if unset.", least=0)
    ignore_eos: bool | None = key(None, "As for training, if unset.")
    max_tokens: int | None = key(None, "`data.max_response_length`, if unset.", least=1)


@dataclass
class RolloutConfig:
    name: Literal["auto", "vllm", "transformers"] = key("auto", "`auto`: vLLM on a GPU if it is installed.")
    n: int = key(1, "Responses per prompt.", least=1)
    temperature: float = key(1.0, "Sampling temperature. The learner scores at the same one.", least=0)
    top_p: float = key(1.0, "Nucleus sampling.", above=0, most=1)
    top_k: int = key(-1, "Sample among the k likeliest tokens. -1 or 0: all.", least=-1)
    seed: int = key(1, "Every response's seed derives from this.", least=0)
    ignore_eos: bool = key(False, "Generate to the length limit.")
    val_override_config: SamplingOverrides = field(default_factory=SamplingOverrides)
    limit_images: int = key(0, "Most images in a prompt. 0: no limit.", least=0)
    dtype: Dtype | None = key(None, "The engine's weights. Default: bf16 on a GPU, fp32 on a CPU.")
    gpu_memory_utilization: float = key(0.6, "The engine's share of each GPU while it generates.", above=0, most=1)
    max_num_batched_tokens: int = key(8192, "Prompt tokens that the engine processes at once.", least=1)
    max_logprob_gap: float | None = key(
        None,
        "Stop when the mean engine-learner gap passes this for 3 steps. Default: 0.01 in fp32, else 0.15.",
        above=0,
    )
    engine_num: int = key(1, "Engines with GPUs of their own, if `hybrid_engine` is false.", least=1)
    tensor_parallel_size: int = key(1, "vLLM: ranks per engine.", least=1)
    enforce_eager: bool = key(False, "vLLM: no CUDA graphs.")
    enable_chunked_prefill: bool = key(False, "vLLM: true forces chunked prefill. False leaves the choice to vLLM.")
    max_model_len: int | None = key(None, "vLLM: longest sequence. Default: prompt plus response.", least=1)
    disable_log_stats: bool = key(True, "vLLM: hide its throughput lines.")
    disable_tqdm: bool = key(False, "Hide the count of finished responses in the progress bar.")


@dataclass
class RewardConfig:
    reward_function: str = key("", "`file.py:fn`. The function's name defaults to `main`. Only agents need none.")
    reward_function_kwargs: dict[str, Any] = key({}, "Keyword arguments for it.")
    reward_type: Literal["batch", "sequential"] | None = key(None, "Beats the script's `REWARD_TYPE`.")
    convention: Literal["auto", "easyr1", "pair", "verl", "trl"] = key(
        "auto", "How the function takes its arguments. `pair`: response and ground truth. `auto`: by its signature."
    )
    skip_special_tokens: bool = key(True, "Leave special tokens out of the response's text.")
    num_cpus: int = key(1, "Processes that score.", least=1)
    timeout: float = key(30.0, "Seconds allowed per response in a call.", above=0)
    max_failure_share: float = key(0.25, "Stop when more of the recent responses cannot be scored.", least=0, most=1)


@dataclass
class AgentConfig:
    environment: str | None = key(None, "`file.py:Class`, with `reset` and `step`.")
    workflow: str | None = key(None, "`file.py:fn`, as `async def fn(task, client)`.")
    kwargs: dict[str, Any] = key({}, "Keyword arguments for the class or the function.")
    history: int | None = key(None, "Earlier steps that an environment's prompt shows. Unset: a growing chat.", least=0)
    max_turns: int = key(10, "Model calls in an episode.", least=1)
    max_timeout: float = key(900.0, "Seconds for one attempt at an episode, generation included.", above=0)
    max_retry_times: int = key(2, "Further attempts at an episode that raised, hung or crashed.", least=0)
    runner_per_model: int = key(2, "Processes that run episodes, per engine.", least=1)
    episodes_per_runner: int = key(64, "Episodes that one process runs at once.", least=1)
    tool_call_parser: Literal["hermes"] | None = key(None, "Turn `<tool_call>` blocks into `tool_calls`.")
    reasoning_parser: Literal["deepseek_r1"] | None = key(None, "Turn text before `</think>` into `reasoning_content`.")

    @property
    def enabled(self) -> bool:
        return bool(self.environment or self.workflow)


@dataclass
class WorkerConfig:
    hybrid_engine: bool = key(True, "The engines share the actor's GPUs. If false, they get some of their own.")
    offload_interval: Literal["auto", "never", "step", "update"] = key(
        "auto",
        "How often what the `offload` keys name leaves the GPU: once a `step`, or after each optimizer `update`. "
        "`auto`: as seldom as memory allows, which may be `never`.",
    )
    actor: ActorConfig = field(default_factory=ActorConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    ref: RefConfig = field(default_factory=RefConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    agent: AgentConfig = field(default_factory=AgentConfig)


@dataclass
class SynchronizerConfig:
    sync_interval: int = key(1, "Steps between weight syncs.", least=1)
    sync_offset: int = key(0, "Steps by which generation runs ahead of training.", least=0)
    sync_style: Literal["fixed", "dynamic_by_explorer", "dynamic_by_trainer"] = key("fixed", "Who decides on a sync.")
    sync_method: Literal["nccl", "checkpoint"] = key("nccl", "A broadcast (gloo on a CPU), or files in the run folder.")
    sync_timeout: float = key(1200.0, "Seconds for a sync, before the engines count as lost.", above=0)

    @property
    def max_staleness(self) -> int:
        return self.sync_offset + self.sync_interval - 1


@dataclass
class TrainerConfig:
    total_epochs: int = key(15, "Passes over the training rows.", least=1)
    max_steps: int | None = key(None, "Steps to train. It beats `total_epochs`.", least=1)
    project_name: str = key("easy_r1", "For the loggers and the default run folder.")
    experiment_name: str = key("demo", "For the loggers and the default run folder.")
    logger: list[LoggerName] = key(["console", "file"], "Where metrics go.")
    device: Literal["auto", "cuda", "cpu"] = key("auto", "`auto`: CUDA if there is a GPU.")
    nnodes: int = key(1, "Machines.", least=1)
    n_gpus_per_node: int | None = key(None, "Workers per machine. Default: every GPU, or one CPU worker.", least=1)
    collective_timeout: float = key(600.0, "Seconds that a rank waits for the others before the run ends.", above=0)
    max_restarts: int = key(0, "Times to restart dead workers from the last checkpoint.", least=0)
    max_try_make_batch: int = key(20, "Filtering gives up after drawing this many batches. 0 or less: never.")
    critic_warmup: int = key(0, "First step that updates the actor, with `gae`.", least=0)
    val_freq: int = key(-1, "Validate every so many steps. The last step always validates.")
    val_before_train: bool = key(True, "Validate before step 1.")
    val_only: bool = key(False, "Validate and stop.")
    val_generations_to_log: int = key(0, "Validation samples sent to the loggers.", least=0)
    dump_rollouts: bool = key(False, "Write every scored response to `rollouts/` as JSONL.")
    save_freq: int = key(-1, "Save every so many steps. The last step always saves.")
    save_every_minutes: float | None = key(None, "Also save when this long has passed since the last save.", above=0)
    save_limit: int = key(-1, "Checkpoints to keep. The newest and the best always stay. -1: all.")
    save_model_only: bool = key(False, "Leave the optimizer's state out.")
    export_every_save: bool = key(False, "Leave a transformers model in every checkpoint, not only the last.")
    save_checkpoint_path: str | None = key(None, "The run folder. Default: `checkpoints/<project>/<experiment>`.")
    load_checkpoint_path: str | None = key(None, "A `global_step_N` folder to continue from.")
    find_last_checkpoint: bool = key(True, "Continue from the run folder's newest checkpoint.")
    profile_steps: list[int] = key([], "Steps whose update `torch.profiler` traces into `profiles/`.")
    ray_timeline: str | None = key(None, "File for Ray's trace of the workers' calls.")


@dataclass
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    worker: WorkerConfig = field(default_factory=WorkerConfig)
    synchronizer: SynchronizerConfig = field(default_factory=SynchronizerConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)

    @property
    def world_size(self) -> int:
        return self.trainer.nnodes * (self.trainer.n_gpus_per_node or 1)

    @property
    def engine_ranks(self) -> int:
        """Those that generate."""
        rollout = self.worker.rollout
        return self.world_size if self.worker.hybrid_engine else rollout.engine_num * rollout.tensor_parallel_size

    @property
    def learner_ranks(self) -> int:
        """Those that train."""
        return self.world_size - (0 if self.worker.hybrid_engine else self.engine_ranks)

    @property
    def run_folder(self) -> str:
        trainer = self.trainer
        return trainer.save_checkpoint_path or f"checkpoints/{trainer.project_name}/{trainer.experiment_name}"

    @property
    def corrects_for_engine(self) -> bool:
        """Stale samples always are."""
        may_be_stale = not self.worker.hybrid_engine and self.synchronizer.max_staleness > 0
        return self.algorithm.importance_correction or may_be_stale

    @property
    def compiles_layers(self) -> bool:
        actor = self.worker.actor
        by_default = actor.use_torch_compile and self.trainer.device == "cuda"
        return by_default if actor.compile_layers == "auto" else actor.compile_layers

    @property
    def offload_interval(self) -> str:
        """`auto` means the one that needs the least memory, until a memory plan replaces it."""
        return "update" if self.worker.offload_interval == "auto" else self.worker.offload_interval

    @property
    def asks_for_offloading(self) -> bool:
        worker = self.worker
        trained = [worker.actor, worker.critic] if self.uses_critic else [worker.actor]
        of_reference = self.uses_kl and worker.ref.offload.offload_params
        return of_reference or any(each.offload.offload_params or each.offload.offload_optimizer for each in trained)

    def offloads(self, model: TrainedModelConfig | RefConfig, what: Offloaded) -> bool:
        """Whether it leaves the GPU between phases. Under FSDP's CPU offload it is never there."""
        asked = model.offload.offload_params if what == "params" else model.offload.offload_optimizer
        return asked and self.offload_interval != "never" and not model.fsdp.enable_cpu_offload

    @property
    def uses_critic(self) -> bool:
        return self.algorithm.adv_estimator in ("gae", "webrl") and not self.trainer.val_only

    @property
    def uses_kl(self) -> bool:
        return not self.algorithm.disable_kl and self.algorithm.kl_coef > 0
