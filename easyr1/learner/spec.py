"""The description of one model, from which a learner is built, and the descriptions of a run's models."""

from dataclasses import dataclass, replace
from typing import Literal

from easyr1.config.schema import Config, FsdpConfig, ModelConfig, OptimConfig, RefConfig, TrainedModelConfig

Role = Literal["actor", "critic", "teacher"]
Offloaded = Literal["weights", "optimizer", "reference"]


@dataclass(frozen=True)
class LearnerSpec:
    """One model: its weights, how it is sharded and trained, and how its passes are sized. The dtypes must be set."""

    settings: TrainedModelConfig
    role: Role = "actor"  # a critic's head has one output, in place of the vocabulary
    reference: RefConfig | None = None  # the KL term's frozen copy. With LoRA it is the model without its adapter.
    full_kl: bool = False  # the KL term is over the whole vocabulary, so the reference runs within this model's pass
    val_only: bool = False  # it will never be updated, so it gets no reference, optimizer state or compiled layers
    seed: int = 1  # of LoRA's initial weights

    # The distribution that responses are sampled from, and so scored under.
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0

    max_sequence_tokens: int = 1024  # a prompt and its response, which is what a micro-batch size counts
    device: str = "cpu"
    world_size: int = 1
    compile_layers: bool = False
    compile_head: bool = True  # on a GPU
    offload_interval: str = "update"

    @property
    def loads_reference(self) -> bool:
        """Whether the reference has weights of its own."""
        return self.reference is not None and not self.settings.model.lora.rank and not self.val_only

    @property
    def asks_for_offloading(self) -> bool:
        own = self.settings.offload
        return (
            own.offload_params
            or own.offload_optimizer
            or bool(self.reference and self.reference.offload.offload_params)
        )

    def offloads(self, what: Offloaded) -> bool:
        """Whether this part leaves the GPU between phases. Under FSDP's CPU offload it is never on the GPU."""
        owner = self.reference if what == "reference" else self.settings
        if owner is None or self.offload_interval == "never" or owner.fsdp.enable_cpu_offload:
            return False
        return owner.offload.offload_optimizer if what == "optimizer" else owner.offload.offload_params

    def needs_fsdp(self, fsdp: FsdpConfig) -> bool:
        """Whether this model, or its reference, goes under FSDP. One rank needs it for mixed precision or offload."""
        offloads = fsdp.enable_cpu_offload and self.device == "cuda"
        return self.world_size > 1 or fsdp.torch_dtype != fsdp.mp_param_dtype or offloads


def actor_spec(config: Config) -> LearnerSpec:
    actor, rollout = config.worker.actor, config.worker.rollout
    return LearnerSpec(
        actor,
        reference=config.worker.ref if config.uses_kl else None,
        full_kl=config.uses_kl and config.algorithm.kl_penalty == "full",
        val_only=config.trainer.val_only,
        seed=config.data.seed,
        temperature=rollout.temperature or 1.0,
        top_k=rollout.top_k,
        top_p=rollout.top_p,
        max_sequence_tokens=config.data.max_prompt_length + config.data.max_response_length,
        device=config.trainer.device,
        world_size=config.learner_ranks,
        compile_layers=config.compiles_layers,
        compile_head=actor.use_torch_compile,
        offload_interval=config.offload_interval,
    )


def learner_specs(config: Config) -> dict[str, LearnerSpec]:
    """The actor, and any critic or teacher that the run's method needs, by role. Only the actor has a reference."""
    actor = actor_spec(config)
    specs, other = {"actor": actor}, replace(actor, reference=None, full_kl=False)
    if config.needs.critic:
        specs["critic"] = replace(other, settings=config.worker.critic, role="critic")
    if config.needs.teacher:  # it scores the actor's batches, so it packs and splits them as the actor does
        teacher = config.worker.teacher
        model = ModelConfig(
            teacher.model_path,
            trust_remote_code=teacher.trust_remote_code,
            freeze_vision_tower=True,
            vision_cache_gb=actor.settings.model.vision_cache_gb,
        )
        settings = replace(actor.settings, model=model, optim=OptimConfig(), fsdp=teacher.fsdp, offload=teacher.offload)
        specs["teacher"] = replace(other, settings=settings, role="teacher")
    return specs
