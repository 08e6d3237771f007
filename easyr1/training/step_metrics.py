"""What is logged about a step, beside its rewards and losses."""

import numpy as np
import psutil

from easyr1.algorithms.advantages import ties_but_for_kl
from easyr1.cluster.workers import balanced_partitions
from easyr1.config.schema import Config
from easyr1.methods.batch import Batch, has_advantage
from easyr1.records import branches_of
from easyr1.tracking.metrics import spread


def policy_metrics(config: Config, batch: Batch) -> dict[str, float]:
    """Metrics of the policy before the update. Entropy and the gap cover the responses that the learner ran."""
    entropies = [branch.entropy for branch in batch.branches if branch.entropy is not None]
    gaps = np.concatenate(
        [
            branch.engine_gap if branch.on_policy is None else branch.engine_gap[branch.on_policy]
            for branch in batch.branches
            if branch.engine_gap is not None
        ]
    )
    gaps = gaps if len(gaps) else np.zeros(1)  # a plugin may train every response under another prompt
    log_probs = [
        branch.engine_log_probs if branch.old_log_probs is None else branch.old_log_probs for branch in batch.branches
    ]
    zero_advantage = [
        not any(map(has_advantage, branches_of(trunks))) or ties_but_for_kl(config, group)
        for group, trunks in zip(batch.groups, batch.trunks_by_group, strict=True)
    ]
    metrics = {
        "actor/entropy": float(np.concatenate(entropies).mean()),
        "actor/entropy_loss": -float(np.concatenate(log_probs).mean()),
        "rollout/logprob_gap_mean": float(np.abs(gaps).mean()),
        "rollout/logprob_gap_max": float(np.abs(gaps).max()),
    }
    if batch.branches[0].advantages is not None and not config.needs.teacher:  # with a teacher, a tie loses nothing
        metrics["rollout/zero_advantage_share"] = float(np.mean(zero_advantage))
    if config.algorithm.partial_rollout.enable:
        fresh_gaps = [
            branch.engine_gap[turn.sampled_in_steps == batch.step]
            for turn, branch in batch.branch_of.items()
            if branch.engine_gap is not None
        ]
        if len(fresh := np.concatenate(fresh_gaps)):
            metrics["rollout/fresh_logprob_gap_mean"] = float(np.abs(fresh).mean())
    if config.corrects_for_engine:
        metrics["actor/importance_weight"] = float(np.exp(gaps).clip(max=config.algorithm.importance_cap).mean())
    return metrics


def speed_metrics(config: Config, batch: Batch, so_far: dict[str, float], usage: dict[str, float]) -> dict[str, float]:
    """Throughput and memory. As in EasyR1, each response is counted with its own prompt, so the figures compare."""
    generated = sum(len(branch.ids) for branch in batch.branches)
    tokens = sum(trunk.unshared_tokens for trunk in batch.trunks)
    seconds, devices = so_far["timing_s/step"], config.world_size
    metrics = {
        "perf/total_num_tokens": tokens,
        "perf/time_per_step": seconds,
        "perf/throughput": tokens / seconds / devices,
        "perf/cpu_memory_used_gb": psutil.virtual_memory().used / 2**30,
        **{f"perf/{name}": value for name, value in usage.items() if name != "peak_flops"},
    }
    for role in ("actor", "critic"):
        if "peak_flops" in usage and f"perf/tflops_{role}" in so_far:
            metrics[f"perf/mfu_{role}"] = so_far[f"perf/tflops_{role}"] * 1e12 / usage["peak_flops"]
    for phase in ("gen", "reward", "old", "ref", "values", "adv", "update_critic", "update_actor"):
        if f"timing_s/{phase}" in so_far:
            count = generated if phase in ("gen", "reward") else tokens
            metrics[f"timing_per_token_ms/{phase}"] = 1000 * so_far[f"timing_s/{phase}"] / count
    return metrics | _balance(batch, config.learner_ranks // config.worker.actor.ulysses_size)


def _balance(batch: Batch, ranks: int) -> dict[str, float]:
    """Tokens per data-parallel rank: if the trunks were split in order, and with balanced partitions."""
    costs = np.array([trunk.tokens for trunk in batch.trunks])
    in_order = [int(part.sum()) for part in np.array_split(costs, ranks)]
    balanced = [int(costs[indices].sum()) for indices in balanced_partitions(costs.tolist(), ranks)]
    return {
        **spread("global_seqlen", in_order),
        "global_seqlen/minmax_diff": max(in_order) - min(in_order),
        "global_seqlen/balanced_min": min(balanced),
        "global_seqlen/balanced_max": max(balanced),
    }
