"""Timing one rank of a recipe's 8 on a single GPU: real sizes, shards, kernels and memory, but nothing is sent.

Each collective is replaced by a local copy of the same size, so the times leave out whatever of NCCL's work would not
hide behind the computation. The weights are random.
"""

import statistics
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmark.fresh import in_fresh_process
from benchmark.recipes import RECIPES
from benchmark.step import STEPS, longest_prompt, planned, step_phases, warm_up
from easyr1.cluster.machine import claim_device
from easyr1.engines.registry import load_prompt_format
from easyr1.learner import loading
from easyr1.learner.flops import peak_flops
from easyr1.learner.learner import Learner
from easyr1.learner.ranks import Ranks
from easyr1.learner.sharding import card_memory, local
from easyr1.learner.spec import actor_spec
from easyr1.memory.estimate import Estimate
from easyr1.memory.model_size import size_up
from easyr1.memory.trial import try_worst_packs
from easyr1.methods.shared.policy_loss import PolicyLoss

GB = 2**30


def _gather(_self, output_tensor, input_tensor, group, async_op=False) -> None:
    parts = output_tensor.view(group.size(), -1)  # the input is the first part
    parts[1:].copy_(input_tensor)


def _reduce(_self, output_tensor, input_tensor, group, op, async_op=False) -> None:
    torch.mean(input_tensor.view(group.size(), -1), 0, out=output_tensor)


def _exchange(received, sent, *_, **__) -> None:
    received.copy_(sent) if received.shape == sent.shape else received.normal_()


@torch.no_grad()
def _fill_at_random(policy, *_, **__) -> None:
    torch.manual_seed(0)  # so that the reference is the actor
    for name, weight in policy.named_parameters():
        is_gain = weight.ndim == 1 and not name.endswith("bias")
        local(weight).copy_(torch.randn(local(weight).shape, device=weight.device) * 0.02 + is_gain)
    for buffer in policy.buffers():
        buffer.uniform_()


def _seconds(work) -> tuple[float, object]:
    torch.accelerator.synchronize()
    start = time.perf_counter()
    result = work()
    torch.accelerator.synchronize()
    return time.perf_counter() - start, result


@mock.patch.object(DefaultAllGather, "__call__", _gather)
@mock.patch.object(DefaultReduceScatter, "__call__", _reduce)
@mock.patch.object(dist, "all_to_all_single", _exchange)
@mock.patch.object(loading, "_fill", _fill_at_random)
def time_steps(name: str, overrides: Sequence[str], folder: Path, steps: int) -> dict:
    recipe = RECIPES[name]
    config = recipe.config(folder, *overrides)
    device = claim_device(config)
    config, plan = planned(config, card_memory(device))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=config.learner_ranks)
    ranks = Ranks.of_this_process(device, config.worker.actor.ulysses_size, timedelta(minutes=1))
    prompt_format, longest = load_prompt_format(config), longest_prompt(config)
    start_up, learner = _seconds(lambda: Learner(actor_spec(config), prompt_format, ranks, PolicyLoss(config)))
    trial, _ = _seconds(lambda: try_worst_packs(learner, config, longest))
    estimate = Estimate(config, size_up(config, prompt_format), longest, card_memory(device))
    result = {"plan": plan, "fast_paths": str(learner.fast_paths), "start_up_s": start_up, "trial_s": trial}
    result["trial_peak_gb"] = torch.cuda.max_memory_allocated() / GB
    result["estimated_gb"] = max(phase.tensors for phase in estimate.phases() if phase.trains) / GB
    warm_up(learner, recipe)
    torch.cuda.reset_peak_memory_stats()
    timed = [
        {phase: _seconds(work) for phase, work in step_phases(config, learner, recipe, str(step)).items()}
        for step in range(steps)
    ]
    result["seconds"] = {phase: [step[phase][0] for step in timed] for phase in timed[0]}
    result["peak_gb"] = torch.cuda.max_memory_allocated() / GB
    if peak := peak_flops(device):
        result["mfu"] = timed[0]["update"][1] / statistics.median(result["seconds"]["update"]) / peak
    dist.destroy_process_group()
    return result


def study(scratch: Path, steps: int) -> dict:
    results = {}
    for title, (name, overrides) in STEPS.items():
        results[title], _ = in_fresh_process("one_rank", "time_steps", name, overrides, scratch, steps)
        print(title, *(f"  {key}: {value}" for key, value in results[title].items()), sep="\n", flush=True)
    return results
