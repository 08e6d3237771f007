"""The keys to change when a run does not fit, found by estimating again."""

import math
from collections.abc import Iterator

from easyr1.config.checks import rank_contradictions
from easyr1.config.fields import Overrides, overridden
from easyr1.config.schema import Config
from easyr1.learner.packing import Budget
from easyr1.learner.spec import actor_spec
from easyr1.memory.estimate import Estimate

_GPUS_PER_NODE, _MOST_GPUS = 8, 256
_USEFUL_BATCH = 32  # responses of the greatest length, which an engine decodes at once


def find_fixes(estimate: Estimate) -> Overrides | None:
    """A few overrides that make every phase fit, on as few GPUs as will do, or None. None changes what is learnt.

    For each number of GPUs it tries the candidates in order, and keeps those that reduce the shortfall.
    """
    for gpus in _gpu_counts(estimate.config):
        changes, shortfall = gpus, _shortfall(estimate, gpus)
        for candidate in _candidates(overridden(estimate.config, gpus), estimate):
            if not shortfall:
                break
            with_candidate = changes | candidate
            new_shortfall = _shortfall(estimate, with_candidate)
            if new_shortfall < shortfall:
                changes, shortfall = with_candidate, new_shortfall
        if shortfall:
            continue
        for key in [key for key in reversed(changes) if key not in gpus]:  # a later change may have done it alone
            without_key = {name: value for name, value in changes.items() if name != key}
            if not _shortfall(estimate, without_key):
                changes = without_key
        return changes
    return None


def _shortfall(estimate: Estimate, changes: Overrides) -> float:
    """The bytes that all phases together lack after these changes, or infinity if the changes are not valid."""
    config = overridden(estimate.config, changes)
    if any(rank_contradictions(config)):
        return math.inf
    changed = Estimate(config, estimate.size, estimate.longest, estimate.room)
    return sum(phase.shortfall for phase in changed.phases()) + _cache_shortfall(changed)


def _cache_shortfall(estimate: Estimate) -> float:
    """The bytes that an engine's cache lacks for a useful batch. It would start with less, and generate slowly."""
    config, rollout = estimate.config, estimate.config.worker.rollout
    if not (config.generates and estimate.on_gpu and estimate.engine.reserves_gpu_share):
        return 0.0
    engines = config.engine_ranks // rollout.tensor_parallel_size
    groups = min(math.ceil(_USEFUL_BATCH / rollout.n), math.ceil(config.data.rollout_batch_size / engines))
    tokens = groups * (estimate.longest.prompt + rollout.n * config.data.max_response_length)
    return estimate.engine_start(cached_tokens=tokens).shortfall


def _gpu_counts(config: Config) -> Iterator[Overrides]:
    """Overrides for the run's own number of GPUs, and then for each doubling of it, filling a node first."""
    changes: Overrides = {}
    yield changes
    per_node, nodes = config.trainer.n_gpus_per_node, config.trainer.nnodes
    while config.trainer.device == "cuda" and 2 * per_node * nodes <= _MOST_GPUS:
        if 2 * per_node <= _GPUS_PER_NODE:
            per_node *= 2
            changes = changes | {"trainer.n_gpus_per_node": per_node}
        else:
            nodes *= 2
            changes = changes | {"trainer.nnodes": nodes}
        yield changes


def _candidates(config: Config, estimate: Estimate) -> Iterator[Overrides]:
    """Keys and values that may save memory. Those that cost the least speed come first."""
    actor, rollout = config.worker.actor, config.worker.rollout
    divisors = [size for size in range(2, _GPUS_PER_NODE + 1) if config.trainer.n_gpus_per_node % size == 0]
    yield {"worker.actor.model.enable_gradient_checkpointing": True}
    yield {"worker.actor.model.checkpointed_layers": estimate.size.decoder.layers}
    smaller_packs = list(_smaller_packs(config, estimate.longest.prompt + config.data.max_response_length))
    yield from smaller_packs
    for role in ("actor", "ref"):
        yield {f"worker.{role}.fsdp.enable_full_shard": True}
        yield {f"worker.{role}.fsdp.fsdp_size": -1}
    yield {"worker.offload_interval": "update"}
    if config.needs.teacher:
        yield {"worker.teacher.offload.offload_params": True}
    yield {"worker.ref.offload.offload_params": True}
    yield {"worker.actor.offload.offload_optimizer": True}
    yield {"worker.actor.offload.offload_params": True}
    if config.needs.critic:
        yield from ({f"worker.critic.offload.offload_{what}": True} for what in ("optimizer", "params"))
    if estimate.engine.reserves_gpu_share:
        shares = [tenths / 10 for tenths in range(2, 10)]
        shares.sort(key=lambda share: abs(share - rollout.gpu_memory_utilization))
        key_heads, now = estimate.size.decoder.key_heads, rollout.tensor_parallel_size
        for size in [now, *(size for size in divisors if size > now and key_heads % size == 0)]:
            for share in shares:  # together, since splitting the engine lets its share shrink
                yield {"worker.rollout.tensor_parallel_size": size, "worker.rollout.gpu_memory_utilization": share}
    if actor.padding_free and estimate.size.can_pack:
        for size in divisors:
            yield {"worker.actor.ulysses_size": size}
            yield from smaller_packs


def _smaller_packs(config: Config, one_sequence: int) -> Iterator[Overrides]:
    """Successive halves of the pack's token budget, or without dynamic batching of the micro-batch sizes."""
    actor = config.worker.actor
    if actor.dynamic_batching:
        tokens = (
            int(max(Budget.of(actor_spec(config), training).tokens for training in (True, False))) // actor.ulysses_size
        )
        fewest = one_sequence // (2 * _GPUS_PER_NODE) + 1  # Ulysses multiplies the budget
        while tokens // 2 >= fewest:
            tokens //= 2
            yield {"worker.actor.max_tokens_per_pack": tokens}
        return
    for key in ("micro_batch_size_per_device_for_update", "micro_batch_size_per_device_for_experience"):
        rows = getattr(actor, key)
        while rows > 1:
            rows //= 2
            yield {f"worker.actor.{key}": rows}
