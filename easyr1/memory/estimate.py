"""The peak memory of one worker in each phase of a step."""

import math
from dataclasses import dataclass

from easyr1.config.checks import longest_response
from easyr1.config.engine_kwargs import max_num_seqs
from easyr1.config.schema import Config, FsdpConfig
from easyr1.engines.registry import engine_type
from easyr1.learner import buckets
from easyr1.learner.critic import as_actor
from easyr1.learner.sharding import WHOLE_GRADIENT_SHARE, needs_fsdp
from easyr1.learner.teacher import teacher_as_actor
from easyr1.memory.activations import FP32, Activations, Longest, inference_bytes
from easyr1.memory.cards import GB
from easyr1.memory.model_size import ModelSize
from easyr1.models.source import DTYPES

# Allowances for what is not a tensor: each of the runtime, NCCL and a sleeping engine, and the allocator's gaps.
_LIBRARY_BYTES, _GAP_SHARE = 1 * GB, 0.1

BytesByUse = dict[str, float]  # such as {"weights": ..., "gradients": ...}; `easyr1 check` prints the names


@dataclass(frozen=True)
class Phase:
    """One worker's peak memory during one phase of a step, in bytes."""

    name: str
    parts: BytesByUse  # the tensors
    overhead: float  # libraries, and the allocator's gaps
    room: float  # what the phase may use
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


def _itemsize(dtype: str | None) -> int:
    return DTYPES[dtype or "fp32"].itemsize


def _moment(gradients: float, gathered: float, activations: float, head: float = 0) -> BytesByUse:
    """What a moment of the backward pass holds beside the resident state."""
    return {"gradients": gradients, "gathered weights": gathered, "activations": activations, "head": head}


class Estimate:
    """Estimates each phase of a step from the config and the model's size. `room` is the device's memory in bytes.

    It is for the longest prompts and responses, and for the steady state, in which the optimizer's state exists.
    """

    def __init__(self, config: Config, size: ModelSize, longest: Longest, room: float) -> None:
        self.config, self.size, self.longest, self.room = config, size, longest, room
        self.actor, self.ref, self.rollout = config.worker.actor, config.worker.ref, config.worker.rollout
        self.on_gpu = config.trainer.device == "cuda"
        self.engine = engine_type(config)
        self.stored_itemsize = _itemsize(self.actor.fsdp.torch_dtype)
        self.compute_itemsize = _itemsize(self.actor.fsdp.mp_param_dtype)
        self.has_reference = config.uses_kl and not self.actor.model.lora.rank and not config.trainer.val_only
        self.shares_device = config.worker.hybrid_engine  # the engine and the learner take turns on it
        self.offloads_weights = self.on_gpu and config.offloads(self.actor, "params")
        self.critic = Estimate(as_actor(config), size.critic, longest, room) if size.critic else None
        self.teacher = Estimate(teacher_as_actor(config), size.teacher, longest, room) if size.teacher else None

    def phases(self) -> list[Phase]:
        """The phases that this run has, in the order of a step."""
        phases = []
        if self.config.generates:
            phases.append(self.weight_sync())
            if self.engine.reserves_gpu_share and self.on_gpu:
                phases.append(self.engine_start())
            phases.append(self.generation())
        if self.teacher:
            phases.append(self.teacher_pass(self.teacher))
        if self.config.trainer.val_only:
            return phases or [self.scoring()]
        needs_old_log_probs = self.actor.global_batch_size < self.config.data.rollout_batch_size
        if self.config.uses_kl or needs_old_log_probs or self.config.algorithm.method != "rl":
            phases.append(self.scoring())
        phases += [self.update(), self.optimizer_step()]
        if self.critic:
            phases.append(self.critic_update(self.critic))
        return phases

    def teacher_pass(self, teacher: "Estimate") -> Phase:
        """The teacher's log-probs, beside whatever else stays on the device."""
        own = teacher.scoring().parts
        parts = {"teacher": own["weights"], **{name: own[name] for name in ("gathered weights", "activations")}}
        return self._phase("teacher's pass", self._resident() | self._sleeping_engine() | parts, trains=True)

    def critic_update(self, critic: "Estimate") -> Phase:
        """The higher of the critic's update and optimizer step, beside whatever else stays on the device."""
        parts = max(critic.update(), critic.optimizer_step(), key=lambda phase: phase.tensors).parts
        beside = sum(size for name, size in self._resident().items() if name != "critic")
        return self._phase("critic's update", parts | {"actor": beside}, trains=True)

    def weight_sync(self) -> Phase:
        """Copying the actor's weights to the engine. Even an actor that is offloaded is on the device for this."""
        itemsize, shards = _itemsize(self.rollout.dtype), self._shards(self.actor.fsdp)
        # The tensor that is being merged or loaded, and beside it the buckets of those that follow.
        buffers: float = self.size.largest_tensor * (2 * FP32 if self.actor.model.lora.rank else itemsize)
        bucket = min(buckets.BUCKET_BYTES, self.size.whole.total * itemsize)
        if shards > 1:  # a gathered bucket, and this rank's cast shards of it. A larger tensor is a bucket by itself.
            buffers += max(bucket, self.size.largest_tensor * itemsize) * (1 + 1 / shards)
        if not self.shares_device and self.config.synchronizer.sync_method != "checkpoint":
            buffers += bucket  # the one that is being filled for the broadcast
        engine = self._engine_weights() if self.shares_device else 0
        return self._phase("weight sync", self._resident() | {"engine": engine, "buffers": buffers})

    def engine_start(self, cached_tokens: int = 0) -> Phase:
        """What an engine that reserves a share of the GPU needs inside it to start.

        Its cache must hold the longest sequence, and for a recurrent model a block for each one that it may run.
        """
        tokens = self.rollout.max_model_len or self.config.data.max_prompt_length + longest_response(self.config)
        ranks = self.rollout.tensor_parallel_size
        cache = max(tokens, cached_tokens) * self._cache_per_token() + self.size.decoder.state_bytes
        if not self.rollout.enforce_eager:  # vLLM captures no CUDA graph without a block for each sequence
            cache = max(cache, max_num_seqs(self.config) * self.size.decoder.state_block_bytes)
        parts = {
            "engine": self._engine_weights(),
            "cache": cache / min(ranks, self.size.decoder.key_heads),
            "activations": self._prefill(max(tokens, self.rollout.max_num_batched_tokens)) / ranks,
        }
        share = self.rollout.gpu_memory_utilization * self.room
        return Phase(f"inside {self.engine.title}'s share", parts, _LIBRARY_BYTES, share)

    def generation(self) -> Phase:
        """Sampling responses, beside whatever the learner leaves on the device."""
        resident = self._resident(actor=not self.offloads_weights) if self.shares_device else {}
        if self.engine.reserves_gpu_share and self.on_gpu:
            share = self.rollout.gpu_memory_utilization * self.room
            libraries = 2 if self.config.learner_ranks > 1 else 1  # the engine's own are inside its share
            resident[f"{self.engine.title}'s share"] = share
            return Phase("generation", resident, libraries * _LIBRARY_BYTES, self.room)
        # Any other engine admits as many groups as there is room for, so what it needs is room for one.
        n, prompt = self.rollout.n, self.longest.prompt
        packed = self.actor.padding_free and self.size.can_pack
        tokens = prompt * (1 if packed else n) + n * longest_response(self.config)
        at_once = self.rollout.max_num_batched_tokens if packed and self.on_gpu else 0
        parts = {
            "engine": self._engine_weights(),
            "one group's cache": tokens * self._cache_per_token() + n * self.size.decoder.state_bytes,
            "activations": max(self._prefill(max(prompt, at_once)), n * self.size.vocabulary * 5 * FP32),
        }
        return self._phase("generation", resident | parts)

    def scoring(self) -> Phase:
        """The passes for the reference's and the old log-probs."""
        activations = Activations(self.config, self.size, self.longest, training=False)
        gathered = [self._gathered(self.actor.fsdp)]
        if self.has_reference:
            gathered.append(self._gathered(self.ref.fsdp))
        arriving = 0
        if self._shards(self.actor.fsdp) > 1:  # the buffer that the root's weights are gathered into
            arriving = self.size.root.total * self.compute_itemsize
        parts = {
            "gathered weights": sum(gathered) if activations.with_reference else max(gathered),
            "activations": max(activations.inference, arriving),
        }
        return self._phase("scoring", self._resident(reference=True) | self._sleeping_engine() | parts, trains=True)

    def update(self) -> Phase:
        """The backward pass of a full pack, at the highest of four moments."""
        size, fsdp, itemsize = self.size, self.actor.fsdp, self.compute_itemsize
        activations = Activations(self.config, size, self.longest, training=True)
        accumulates, sharded = activations.load.accumulates_gradients, needs_fsdp(self.config, fsdp)
        reduce_itemsize = _itemsize(fsdp.mp_reduce_dtype)

        # Gathered weights: while the decoder's layers run, after them, and at the very end.
        gathered = self._gathered(fsdp)
        if accumulates and not fsdp.enable_full_shard:  # ZeRO-2 keeps them for the next pack
            after_layers = at_end = gathered
        else:
            after_layers = size.root.total * itemsize if sharded else 0
            at_end = 0
        with_reference = activations.with_reference and self.has_reference
        if with_reference:
            gathered += self._gathered(self.ref.fsdp)

        # Gradients that are already summed: from earlier packs, and once this pack's layers are done.
        all_gradients = self._trained_shard() * self.stored_itemsize
        small = FP32 * size.whole.trained <= WHOLE_GRADIENT_SHARE * self.room
        if accumulates and small and self.config.learner_ranks > 1 and not fsdp.enable_cpu_offload:
            all_gradients = size.whole.trained * reduce_itemsize  # they stay unreduced until the last pack
        if accumulates:
            earlier_packs = finished_layers = all_gradients
        else:
            earlier_packs, finished_layers = 0, all_gradients * (1 - size.root.trained / size.whole.trained)

        # New, unsharded gradients. Without FSDP, a later pack adds them straight to those that exist.
        new_itemsize = itemsize if sharded or not accumulates else 0
        new_head, new_root = size.head.trained * new_itemsize, size.root.trained * new_itemsize
        # FSDP copies a unit's whole gradient into one buffer to reduce it, and holds the last unit's meanwhile.
        layer_buffer, root_buffers = 0, 0.0
        if sharded:
            layer_buffer = size.layer.trained * reduce_itemsize
            root_buffers = size.root.trained * (reduce_itemsize + max(itemsize, reduce_itemsize / self._shards(fsdp)))
        new_layer = layer_buffer + size.layer.trained * new_itemsize

        in_head = _moment(earlier_packs, gathered, activations.kept, head=activations.head(backward=True))
        in_last_layer = _moment(
            earlier_packs + new_head + new_layer, gathered, activations.kept + activations.layer_backward
        )
        in_tower = _moment(
            finished_layers + new_root + layer_buffer,
            after_layers,
            activations.kept_by_tower + activations.tower_backward,
        )
        reducing_root = _moment(finished_layers + max(root_buffers, new_root + size.head.trained * itemsize), at_end, 0)
        parts = max(in_head, in_last_layer, in_tower, reducing_root, key=lambda moment: sum(moment.values()))
        if self.config.offload_interval == "step":
            parts["optimizer"] = self._optimizer()
        parts = self._resident(reference=with_reference) | self._sleeping_engine() | parts
        return self._phase("update", parts, trains=True)

    def optimizer_step(self) -> Phase:
        """Applying the gradients. Even an optimizer that is offloaded is on the device for this."""
        trained = self._trained_shard()
        parts = {"optimizer": self._optimizer(), "gradients": trained * self.stored_itemsize}
        if self.actor.optim.strategy == "adamw_bf16":  # it works on one tensor at a time, in fp32
            parts["buffers"] = min(trained, self.size.largest_tensor / self._shards(self.actor.fsdp)) * 5 * FP32
        return self._phase("optimizer step", self._resident() | self._sleeping_engine() | parts, trains=True)

    def _phase(self, name: str, parts: BytesByUse, trains: bool = False) -> Phase:
        """A phase that may use the whole device, with the allowances for what is not a tensor."""
        libraries = 1  # the runtime
        if self.on_gpu and self.config.learner_ranks > 1:
            libraries += 1  # NCCL
        if self.on_gpu and self.engine.reserves_gpu_share and self.config.generates:
            libraries += 1  # what the engine keeps while it sleeps
        return Phase(name, parts, libraries * _LIBRARY_BYTES + _GAP_SHARE * sum(parts.values()), self.room, trains)

    def _resident(self, actor: bool = True, reference: bool = False) -> BytesByUse:
        """What is on the device, given whether the phase needs the actor and the reference there."""
        size, on_cpu = self.size, not self.on_gpu  # on a CPU there is nowhere to offload to
        frozen = size.whole.total - size.whole.trained - size.unsharded
        shard = (
            self._trained_shard() * self.stored_itemsize + frozen * self._held(self.actor.fsdp) * self.compute_itemsize
        )
        weights = shard + size.unsharded * self.compute_itemsize
        parts = {"weights": weights if actor or on_cpu else 0.0}
        if on_cpu or not self.config.offloads(self.actor, "optimizer"):
            parts["optimizer"] = self._optimizer()
        if self.has_reference and (reference or on_cpu or not self.config.offloads(self.ref, "params")):
            fsdp = self.ref.fsdp
            shard = (size.whole.total - size.unsharded) * self._held(fsdp) * _itemsize(fsdp.torch_dtype)
            parts["reference"] = shard + size.unsharded * _itemsize(fsdp.mp_param_dtype)
        if critic := self.critic:
            parts["critic"] = sum(critic._resident(actor=not critic.offloads_weights).values())
        if teacher := self.teacher:
            parts["teacher"] = teacher._resident(actor=not teacher.offloads_weights)["weights"]
        return parts

    def _shards(self, fsdp: FsdpConfig) -> int:
        """The number of ranks that a model is sharded over."""
        return fsdp.fsdp_size if 0 < fsdp.fsdp_size < self.config.learner_ranks else self.config.learner_ranks

    def _held(self, fsdp: FsdpConfig) -> float:
        """The share of each sharded tensor that lives on this device."""
        return 0.0 if fsdp.enable_cpu_offload and self.on_gpu else 1 / self._shards(fsdp)

    def _trained_shard(self) -> float:
        """The number of trained parameters that live on this device."""
        return self.size.whole.trained * self._held(self.actor.fsdp)

    def _optimizer(self) -> float:
        if self.config.trainer.val_only:
            return 0.0
        if self.actor.optim.strategy == "adamw":
            return self._trained_shard() * 2 * self.stored_itemsize
        states = 3 if self.stored_itemsize < FP32 else 2  # two moments, and for half-precision weights a compensation
        return self._trained_shard() * states * _itemsize("bf16")

    def _gathered(self, fsdp: FsdpConfig) -> float:
        """The bytes of unsharded weights that FSDP holds during a pass.

        The root is whole throughout. So are the running layer and the next, and under ZeRO-2 every layer.
        """
        if not needs_fsdp(self.config, fsdp):
            return 0.0
        size = self.size
        arriving = 2 * size.layer.total if self._shards(fsdp) > 1 else 0
        whole = size.root.total + size.layer.total if fsdp.enable_full_shard else size.whole.total - size.unsharded
        return (whole + arriving) * _itemsize(fsdp.mp_param_dtype)

    def _engine_weights(self) -> float:
        """The bytes of the engine's own copy of the weights, which is none if it can run the actor's model."""
        fsdp = self.actor.fsdp
        has_own_copy = (
            self.engine.reserves_gpu_share
            or not self.shares_device
            or needs_fsdp(self.config, fsdp)
            or self.rollout.dtype != fsdp.mp_param_dtype
            or (self.on_gpu and self.actor.offload.offload_params)  # even if the plan says never
        )
        if not has_own_copy or not self.config.generates:
            return 0
        parameters = self.size.whole.total
        return math.ceil(parameters / self.rollout.tensor_parallel_size) * _itemsize(self.rollout.dtype)

    def _sleeping_engine(self) -> BytesByUse:
        """The engine's weights while the learner runs. Only on a GPU does sleeping free them."""
        return {} if self.on_gpu or not self.shares_device else {"engine": self._engine_weights()}

    def _cache_per_token(self) -> int:
        return self.size.decoder.cached * _itemsize(self.rollout.dtype)

    def _prefill(self, tokens: int) -> float:
        """The activations of a prefill of so many tokens, in the decoder or in the tower, whichever are larger."""
        size, itemsize = self.size, _itemsize(self.rollout.dtype)
        in_tower = (
            self.longest.media * size.patches_per_token * inference_bytes(size.tower, itemsize) if size.tower else 0
        )
        return max(tokens * inference_bytes(size.decoder, itemsize), in_tower)
