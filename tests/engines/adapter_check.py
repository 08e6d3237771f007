"""A check, for any engine, that it samples from a LoRA update too small to survive merging in bf16."""

import numpy as np
import torch

from easyr1.cluster.services.weight_transfer import EngineWeights
from easyr1.engines.protocol import Request, Sampling
from easyr1.records import Branch, MiniBatch, Trunk
from tests.support.prompts import gradients_of, log_probs_of, prompt_with

BF16_LORA = [
    *("worker.actor.model.lora.rank=4", "worker.actor.model.lora.alpha=6"),
    *("worker.rollout.dtype=bf16", "worker.actor.fsdp.mp_param_dtype=bf16"),
]


def finish(engine, requests=()):
    for request in requests:
        engine.submit(request)
    completions = []
    while engine.busy:
        completions += engine.step()
    return {completion.request_id: completion.samples for completion in completions}


def assert_follows_a_small_update(engine, learner):
    """Train the adapter towards one token, with every entry of B at 1e-4, and follow that token's log-prob."""
    prompt = prompt_with(learner.policy.format, [], np.random.default_rng(0))
    as_synced, version = EngineWeights(learner.config, learner), 0

    def sampled(weights):
        nonlocal version
        engine.sleep()
        engine.wake(weights, version := version + 1, lambda: None)
        [[sample]] = finish(engine, [Request(0, prompt, 1, 0, Sampling(1, temperature=0))]).values()
        return sample

    start = sampled(as_synced.stream())
    trunks = [Trunk(prompt, [Branch(start.ids, start.log_probs, np.ones(1, np.float32))])]

    def actor_log_prob():
        return log_probs_of(learner.compute_log_probs(trunks, "actor")).item()

    def step_to(part, size):
        for name, gradient in gradients_of(learner, trunks, MiniBatch.of(trunks))[1].items():
            if part in name:
                weight = learner.weights.trainable[name].data
                weight = weight.to_local() if hasattr(weight, "to_local") else weight
                weight.copy_(-size * gradient.sign())

    def engine_change(weights):
        sample = sampled(weights)
        assert sample.ids.tolist() == start.ids.tolist()
        return (sample.log_probs - start.log_probs).item()

    def merged_weights():
        """As an engine would get them if it took no adapters. The zeros are for one that keeps its last adapter."""
        yield from learner.weights.stream(torch.bfloat16)
        for name, weight in as_synced.stream():
            if ".lora_" in name:
                yield name, torch.zeros_like(weight)

    actor_start = actor_log_prob()
    step_to("lora_B", 1e-4)
    changes = []
    for size in (0.05, 0.085):  # peft starts A within 0.088 of zero at this width
        step_to("lora_A", size)
        step_to("lora_B", 1e-4)
        changes.append((actor_log_prob() - actor_start, engine_change(as_synced.stream())))
    for actor_change, change in changes:
        assert actor_change > 0.08
        assert abs(change - actor_change) < 0.2 * actor_change
    assert engine_change(merged_weights()) < 0.5 * actor_change
