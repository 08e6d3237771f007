"""The peak memory of one worker in each phase of a step."""

import math
from dataclasses import dataclass

from easyr1.config.checks import longest_response
from easyr1.config.schema import Config, FsdpConfig
from easyr1.learner.critic import as_actor
from easyr1.learner.sharding import WHOLE_GRADIENT_SHARE, needs_fsdp
from easyr1.memory.activations import FP32, Activations, Longest, inference_bytes
from easyr1.memory.cards import GB
from easyr1.memory.model_size import ModelSize
from easyr1.models.source import DTYPES

# Allowances for what is not a tensor: each of the runtime, NCCL and a sleeping vLLM, and the allocator's gaps.
_LIBRARY_BYTES, _GAP_SHARE = 1 * GB, 0.1

Parts = dict[str, float]


@dataclass(frozen=True)
class Phase:
    name: str
    parts: Parts  # bytes, by what they hold
    overhead: float
    room: float
    trains: bool = False  # the learner has the device, and not the engine

    @property
    def tensors(self) -> float:
        return sum(self.parts.values())

    @property
    def total(self) -> float:
        return self.tensors + self.overhead

    @property
    def shortfall(self) -> float:
        return max(0.0, self.total - self.room)


def _width(dtype: str | None) -> int:
    return DTYPES[dtype or "fp32"].itemsize


class Estimate:
    """For the steady state, in which the optimizer's state exists, and for the longest prompts and responses."""

    def __init__(self, config: Config, size: ModelSize, longest: Longest, room: float) -> None:
        self.config, self.size, self.longest, self.room = config, size, longest, room
        self.actor, self.ref, self.rollout = config.worker.actor, config.worker.ref, config.worker.rollout
        self.on_gpu = config.trainer.device == "cuda"
        self.stored, self.computed = _width(self.actor.fsdp.torch_dtype), _width(self.actor.fsdp.mp_param_dtype)
        self.has_reference = config.uses_kl and not self.actor.model.lora.rank and not config.trainer.val_only
        self.shared = config.worker.hybrid_engine
        self.offloads_weights = self.on_gpu and config.offloads(self.actor, "params")
        self.critic = size.critic and Estimate(as_actor(config), size.critic, longest, room)

    def phases(self) -> list[Phase]:
        phases = [self.weight_sync(), *self.vllm_start(), self.generation()]
        if self.config.trainer.val_only:
            return phases
        scores = self.config.uses_kl or self.actor.global_batch_size < self.config.data.rollout_batch_size
        return [*phases, *[self.scoring()] * scores, self.update(), self.optimizer_step(), *self.critic_update()]

    def critic_update(self) -> list[Phase]:
        if not self.critic:
            return []
        parts = max(self.critic.update(), self.critic.optimizer_step(), key=lambda phase: phase.tensors).parts
        beside = sum(size for name, size in self._resident().items() if name != "critic")
        return [self._phase("critic's update", parts | {"actor": beside}, trains=True)]

    def weight_sync(self) -> Phase:
        """An actor that is offloaded leaves only when the engine has its weights."""
        in_flight = 2 * FP32 if self.actor.model.lora.rank else _width(self.rollout.dtype)
        parts = {"engine": self._engine_weights() * self.shared, "buffers": self.size.largest_tensor * in_flight}
        return self._phase("weight sync", self._resident() | parts)

    def vllm_start(self) -> list[Phase]:
        """vLLM refuses to start unless its share holds the longest sequence."""
        if self.rollout.name != "vllm" or not self.on_gpu:
            return []
        tokens = self.rollout.max_model_len or self.config.data.max_prompt_length + longest_response(self.config)
        ranks = self.rollout.tensor_parallel_size
        parts = {
            "engine": self._engine_weights(),
            "cache": tokens * self._cache_per_token() / min(ranks, self.size.decoder.key_heads),
            "activations": self._prefill(max(tokens, self.rollout.max_num_batched_tokens)) / ranks,
        }
        return [Phase("inside vLLM's share", parts, _LIBRARY_BYTES, self.rollout.gpu_memory_utilization * self.room)]

    def generation(self) -> Phase:
        resident = self._resident(actor=not self.offloads_weights) if self.shared else {}
        if self.rollout.name == "vllm" and self.on_gpu:
            share = self.rollout.gpu_memory_utilization * self.room
            overhead = _LIBRARY_BYTES * (1 + (self.config.learner_ranks > 1))
            return Phase("generation", resident | {"vLLM's share": share}, overhead, self.room)
        # This engine admits as many groups as there is room for, so what it needs is room for one.
        n, prompt = self.rollout.n, self.longest.prompt
        packed = self.actor.padding_free and self.size.can_pack
        tokens = prompt * (1 if packed else n) + n * longest_response(self.config)
        at_once = self.rollout.max_num_batched_tokens if packed and self.on_gpu else 0
        parts = {
            "engine": self._engine_weights(),
            "one group's cache": tokens * self._cache_per_token(),
            "activations": max(self._prefill(max(prompt, at_once)), n * self.size.vocabulary * 5 * FP32),
        }
        return self._phase("generation", resident | parts)

    def scoring(self) -> Phase:
        """The passes for the reference's and the old log-probs."""
        activations = Activations(self.config, self.size, self.longest, training=False)
        gathered = [self._gathered(each) for each in [self.actor.fsdp, *[self.ref.fsdp] * self.has_reference]]
        arriving = self.size.root.total * self.computed * (self._shards(self.actor.fsdp) > 1)  # the root's buffer
        parts = {
            "gathered weights": sum(gathered) if activations.with_reference else max(gathered),
            "activations": max(activations.inference, arriving),
        }
        return self._phase("scoring", self._resident(reference=True) | self._sleeping_engine() | parts, trains=True)

    def update(self) -> Phase:
        """The highest of four moments in the backward pass of a full pack."""
        size, fsdp, width = self.size, self.actor.fsdp, self.computed
        activations = Activations(self.config, size, self.longest, training=True)
        accumulates, sharded = activations.load.is_one_of_several, needs_fsdp(self.config, fsdp)
        reduced, gathered = _width(fsdp.mp_reduce_dtype), self._gathered(fsdp)
        stays_whole = accumulates and not fsdp.enable_full_shard
        after_layers = gathered if stays_whole else size.root.total * width * sharded
        if with_reference := activations.with_reference and self.has_reference:
            gathered += self._gathered(self.ref.fsdp)

        complete = self._trained_shard() * self.stored
        small = FP32 * size.whole.trained <= WHOLE_GRADIENT_SHARE * self.room
        if accumulates and small and self.config.learner_ranks > 1 and not fsdp.enable_cpu_offload:
            complete = size.whole.trained * reduced  # `GradientSync` leaves them unreduced
        earlier = complete * accumulates
        of_layers = complete if accumulates else complete * (1 - size.root.trained / size.whole.trained)
        of_head = size.head.trained * width * (sharded or not accumulates)
        of_root = size.root.trained * width * (sharded or not accumulates)
        # FSDP copies a unit's whole gradient into one buffer to reduce it, and holds the last unit's meanwhile.
        buffer = size.layer.trained * reduced * sharded
        of_layer = buffer + size.layer.trained * width * (sharded or not accumulates)
        reducing = size.root.trained * (reduced + max(width, reduced / self._shards(fsdp))) * sharded

        moments = [  # in the head, the last layer, the tower, and the root's reduction
            (earlier, gathered, activations.kept, activations.head(backward=True)),
            (earlier + of_head + of_layer, gathered, activations.kept + activations.layer_backward, 0),
            (of_layers + of_root + buffer, after_layers, activations.kept_by_tower + activations.tower_backward, 0),
            (of_layers + max(reducing, of_root + size.head.trained * width), after_layers * stays_whole, 0, 0),
        ]
        names = ("gradients", "gathered weights", "activations", "head")
        parts = dict(zip(names, max(moments, key=sum), strict=True))
        if self.config.offload_interval == "step":
            parts["optimizer"] = self._optimizer()
        parts = self._resident(reference=with_reference) | self._sleeping_engine() | parts
        return self._phase("update", parts, trains=True)

    def optimizer_step(self) -> Phase:
        """An optimizer that is offloaded comes back for it."""
        trained = self._trained_shard()
        parts = {"optimizer": self._optimizer(), "gradients": trained * self.stored}
        if self.actor.optim.strategy == "adamw_bf16":  # it works on one tensor at a time, in fp32
            parts["buffers"] = min(trained, self.size.largest_tensor / self._shards(self.actor.fsdp)) * 5 * FP32
        return self._phase("optimizer step", self._resident() | self._sleeping_engine() | parts, trains=True)

    def _phase(self, name: str, parts: Parts, trains: bool = False) -> Phase:
        libraries = 1 + self.on_gpu * ((self.config.learner_ranks > 1) + (self.rollout.name == "vllm"))
        return Phase(name, parts, libraries * _LIBRARY_BYTES + _GAP_SHARE * sum(parts.values()), self.room, trains)

    def _resident(self, actor: bool = True, reference: bool = False) -> Parts:
        """What is on the device, given whether the phase needs the actor and the reference there."""
        size, stays = self.size, not self.on_gpu
        frozen = size.whole.total - size.whole.trained - size.unsharded
        shard = self._trained_shard() * self.stored + frozen * self._held(self.actor.fsdp) * self.computed
        parts = {"weights": (shard + size.unsharded * self.computed) * (actor or stays)}
        if stays or not self.config.offloads(self.actor, "optimizer"):
            parts["optimizer"] = self._optimizer()
        if self.has_reference and (reference or stays or not self.config.offloads(self.ref, "params")):
            fsdp = self.ref.fsdp
            shard = (size.whole.total - size.unsharded) * self._held(fsdp) * _width(fsdp.torch_dtype)
            parts["reference"] = shard + size.unsharded * _width(fsdp.mp_param_dtype)
        if critic := self.critic:
            parts["critic"] = sum(critic._resident(actor=not critic.offloads_weights).values())
        return parts

    def _shards(self, fsdp: FsdpConfig) -> int:
        return fsdp.fsdp_size if 0 < fsdp.fsdp_size < self.config.learner_ranks else self.config.learner_ranks

    def _held(self, fsdp: FsdpConfig) -> float:
        """The share of each sharded tensor that lives on this device."""
        return 0.0 if fsdp.enable_cpu_offload and self.on_gpu else 1 / self._shards(fsdp)

    def _trained_shard(self) -> float:
        return self.size.whole.trained * self._held(self.actor.fsdp)

    def _optimizer(self) -> float:
        if self.config.trainer.val_only:
            return 0.0
        if self.actor.optim.strategy == "adamw":
            return self._trained_shard() * 2 * self.stored
        return self._trained_shard() * (2 + (self.stored < FP32)) * _width("bf16")

    def _gathered(self, fsdp: FsdpConfig) -> float:
        """The root is whole throughout a pass. So are the running layer and the next, and under ZeRO-2 every layer."""
        if not needs_fsdp(self.config, fsdp):
            return 0.0
        size = self.size
        arriving = 2 * size.layer.total * (self._shards(fsdp) > 1)
        whole = size.root.total + size.layer.total if fsdp.enable_full_shard else size.whole.total - size.unsharded
        return (whole + arriving) * _width(fsdp.mp_param_dtype)

    def _engine_weights(self) -> float:
        """Nothing where the transformers engine runs the actor's own model."""
        fsdp, offloads = (
            self.actor.fsdp,
            self.on_gpu and self.actor.offload.offload_params,
        )  # even if the plan says never
        own = needs_fsdp(self.config, fsdp) or self.rollout.dtype != fsdp.mp_param_dtype or offloads
        count = self.size.whole.total - self.size.whole.trained * bool(self.actor.model.lora.rank)
        share = math.ceil(count / self.rollout.tensor_parallel_size)
        return share * _width(self.rollout.dtype) * (own or self.rollout.name == "vllm" or not self.shared)

    def _sleeping_engine(self) -> Parts:
        return {} if self.on_gpu or not self.shared else {"engine": self._engine_weights()}

    def _cache_per_token(self) -> int:
        return self.size.decoder.layers * 2 * self.size.decoder.keys * _width(self.rollout.dtype)

    def _prefill(self, tokens: int) -> float:
        size, width = self.size, _width(self.rollout.dtype)
        in_tower = self.longest.media * size.patches_per_token * inference_bytes(size.tower, width) if size.tower else 0
        return max(tokens * inference_bytes(size.decoder, width), in_tower)
