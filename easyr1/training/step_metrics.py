"""What is logged about a step, beside its rewards and losses."""

import numpy as np
import psutil

from easyr1.algorithms.advantages import tied
from easyr1.cluster.dealing import deal
from easyr1.config.checks import NEED_A_GROUP
from easyr1.config.schema import Config
from easyr1.records import Group
from easyr1.tracking.metrics import length_metrics, spread
from easyr1.training.batch import Batch, branches_of, has_advantage


def policy_metrics(config: Config, batch: Batch) -> dict[str, float]:
    """At the weights from before the update. Entropy and the gap cover the responses that the learner ran."""
    gaps = np.concatenate([branch.engine_gap for branch in batch.branches if branch.engine_gap is not None])
    log_probs = [each.engine_log_probs if each.old_log_probs is None else each.old_log_probs for each in batch.branches]
    inert = [
        not any(map(has_advantage, branches_of(trunks))) or _only_kl_differs(config, group)
        for group, trunks in zip(batch.groups, batch.trunks_by_group, strict=True)
    ]
    metrics = {
        **length_metrics(batch.groups, config.data),
        "actor/entropy": float(np.concatenate(batch.entropies).mean()),
        "actor/entropy_loss": -float(np.concatenate(log_probs).mean()),
        "rollout/logprob_gap_mean": float(np.abs(gaps).mean()),
        "rollout/logprob_gap_max": float(np.abs(gaps).max()),
        "rollout/zero_advantage_share": float(np.mean(inert)),
    }
    if config.corrects_for_engine:
        metrics["actor/importance_weight"] = float(np.exp(gaps).clip(max=config.algorithm.importance_cap).mean())
    return metrics


def _only_kl_differs(config: Config, group: Group) -> bool:
    """With KL in the reward, a group whose scores tie still has advantages. They say nothing about the task."""
    algorithm = config.algorithm
    if not config.uses_kl or algorithm.use_kl_loss or algorithm.adv_estimator not in (*NEED_A_GROUP, "remax"):
        return False
    penalty = algorithm.multi_step.invalid_action_penalty * (algorithm.adv_estimator == "multi_step_grpo")
    scores = [each.reward - penalty * sum(not turn.valid for turn in each.turns) for each in group.episodes]
    return tied(np.array(scores if group.greedy_reward is None else [*scores, group.greedy_reward]))


def speed_metrics(config: Config, batch: Batch, so_far: dict[str, float], usage: dict[str, float]) -> dict[str, float]:
    """Tokens are counted as EasyR1 counts them, each response with its own prompt, so that the figures compare."""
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


def _balance(batch: Batch, hands: int) -> dict[str, float]:
    """Tokens per rank if groups were dealt in order, and when they are dealt by cost."""
    costs = np.array([trunk.tokens for trunk in batch.trunks])
    in_order = [int(part.sum()) for part in np.array_split(costs, hands)]
    balanced = [int(costs[hand].sum()) for hand in deal(costs.tolist(), hands)]
    return {
        **spread("global_seqlen", in_order),
        "global_seqlen/minmax_diff": max(in_order) - min(in_order),
        "global_seqlen/balanced_min": min(balanced),
        "global_seqlen/balanced_max": max(balanced),
    }
