"""Counting the phases of a step, and single layers, for the GPU recipes."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from benchmark.cost.counts import Counts
from benchmark.cost.meta_gpu import meta_gpu
from benchmark.recipes import RECIPES, Recipe
from easyr1.learner.learner import Learner
from easyr1.learner.objective import Totals
from easyr1.learner.packing import Pack
from easyr1.models.registry import load_format
from easyr1.records import Trunk

OFFLOADING = [
    f"worker.{key}=true"
    for key in ("actor.offload.offload_params", "actor.offload.offload_optimizer", "ref.offload.offload_params")
]
STEPS = {
    "Geometry3K": ("geometry3k", []),
    "Geometry3K, offloading forced": ("geometry3k", OFFLOADING),
    "Long video": ("long_video", []),
}
LAYER_TOKENS = 16384
_ALONE = ["trainer.n_gpus_per_node=1", "worker.actor.fsdp.torch_dtype=bf16", "worker.actor.optim.strategy=adamw_bf16"]
_ALONE += ["algorithm.disable_kl=true", "trainer.max_restarts=0"]


def count_step(recipe: Recipe, folder: Path, *overrides: str) -> dict[str, Counts]:
    """One rank's part of a step in the steady state, phase by phase as the training loop calls them."""
    config = recipe.config(folder, *overrides)
    actor, prompt_format = config.worker.actor, load_format(config)
    groups = actor.global_batch_size * actor.ulysses_size // config.learner_ranks
    mini_batches = [
        recipe.trunks(prompt_format, groups, config.worker.rollout.n, name=str(index))
        for index in range(config.data.rollout_batch_size // actor.global_batch_size)
    ]
    with meta_gpu(config) as (ranks, counter):
        learner = Learner(config, prompt_format, ranks)

        def score(role: str, batches: list[list[Trunk]]) -> None:
            learner.evaluate([trunk for trunks in batches for trunk in trunks], role)

        def update(batches: list[list[Trunk]]) -> None:
            for trunks in batches:
                learner.update(trunks, Totals.of(Pack(trunks).branches), lr=1e-6)

        def sync() -> None:
            for _ in learner.weights.stream(torch.bfloat16):
                pass
            learner.offload()

        phases = {"reference": lambda: score("reference", mini_batches)} if config.uses_kl else {}
        phases |= {"old log-probs": lambda: score("actor", mini_batches[1:])}
        phases |= {"update": lambda: update(mini_batches), "weight sync": sync}
        results = {}
        update([recipe.trunks(prompt_format, 1, 1, name="warm-up")])  # what only the first step does
        sync()
        for name, phase in phases.items():
            with counter.apart() as results[name]:
                phase()
    return results


def count_pass(recipe: Recipe, folder: Path, with_media: bool, *overrides: str) -> Counts:
    """Forward and backward over one pack on one GPU, without FSDP. It has about `LAYER_TOKENS` tokens, or patches."""
    config = recipe.config(folder, *_ALONE, *overrides)
    prompt_format = load_format(config)
    trunks = recipe.trunks(prompt_format, 12 if with_media is not None else 8, config.worker.rollout.n)
    if not with_media:
        ids = np.zeros_like(trunks[0].prompt.ids)
        trunks = [Trunk(replace(trunk.prompt, ids=ids, media=()), trunk.branches) for trunk in trunks]
    with meta_gpu(config) as (ranks, counter):
        learner = Learner(config, prompt_format, ranks)
        with counter.apart() as counts:
            learner.actor(Pack(trunks), None).hidden.sum().backward()
    return counts


def count_layers(folder: Path, *overrides: str) -> dict[str, Counts]:
    """Each is the difference between two passes that differ in nothing else."""
    recipe = RECIPES["geometry3k"]

    def count(layers: int, blocks: int, with_media: bool | None) -> Counts:
        return count_pass(recipe.with_depth(layers, blocks), folder, with_media, *overrides)

    return {
        "decoder layer": count(2, 1, None) - count(1, 1, None),
        "vision block": count(1, 2, True) - count(1, 1, True),
        "whole tower": count(1, 32, True) - count(1, 32, False),
    }


_COLUMNS = {
    "necessary_flops": ("TFLOP", 1e12), "recomputed_flops": ("recomputed", 1e12), "unaligned_flops": ("unaligned", 1e12),
    "other_bytes": ("other GB", 2**30), "launches": ("launches", 1), "host_syncs": ("host syncs", 1),
    "collective_bytes": ("collective GB", 2**30), "pcie_bytes": ("PCIe GB", 2**30), "lower_bound_s": ("at least ms", 1e-3),
}  # fmt: skip


def show(title: str, rows: dict[str, Counts]) -> dict:
    print(f"\n{title}\n{'':16}" + "".join(f"{heading:>14}" for heading, _ in _COLUMNS.values()))
    for name, counts in rows.items():
        cells = (f"{getattr(counts, key) / unit:14,.{int(unit != 1)}f}" for key, (_, unit) in _COLUMNS.items())
        print(f"{name:16}" + "".join(cells), flush=True)
    return {name: asdict(counts) | {"lower_bound_s": counts.lower_bound_s} for name, counts in rows.items()}


def study(scratch: Path) -> dict:
    print("Counts for one H100, not measurements. Compiled code is counted with Inductor's CPU back end.")
    results = {"Checkpointed layers": show("Checkpointed layers", count_layers(scratch))}
    for title, (recipe, overrides) in STEPS.items():
        phases = count_step(RECIPES[recipe], scratch, *overrides)
        results[title] = show(title, phases | {"step": sum(phases.values(), Counts())})
    return results
