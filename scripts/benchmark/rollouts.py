"""What streamed filtering, partial rollouts and skipping tied prompts save, and what they cost in learning.

Every run trains a tiny random Llama on a real engine, to write lower-case letters.
"""

import dataclasses
import itertools
import random
import statistics
from pathlib import Path
from unittest import mock

from benchmark.fresh import in_fresh_process
from easyr1.training.rollout.generate import EpisodeGenerator
from tests.support.passes import KEEPS_40_PERCENT, longest_responses
from tests.support.runs import Project, RunFiles
from tests.support.tiny_models import build

SEEDS = (1, 2, 3)
SIZES = ["data.rollout_batch_size=8", "worker.actor.global_batch_size=8", "worker.rollout.ignore_eos=true"]
FILTERING = "algorithm.online_filtering=true"
MEDIAN_LENGTH, LIMIT = 16, 128
TARGET_REWARD = 0.6

# A quarter of the rows are too easy and a quarter too hard. Only the others report `letters`.
HALF_TIED = """
def score(item):
    row, share = int(item["ground_truth"]), sum("a" <= c <= "z" for c in item["response"]) / item["response_length"]
    return {"overall": float(row % 4 == 1)} if row % 2 else {"overall": 0.05 + 0.9 * share, "letters": share}

REWARD_TYPE = "sequential"
"""


def _heavy_tailed(generator, draw, engine, prompt, n, seed, sampling, submit=EpisodeGenerator._submit):
    """Each draw's responses get a log-normal length, which learning cannot change."""
    length = min(LIMIT, 1 + int(MEDIAN_LENGTH * random.Random(draw.seed).lognormvariate(0, 1)))
    left = length - (len(prompt.ids) - len(draw.prompt.ids))
    return submit(generator, draw, engine, prompt, n, seed, dataclasses.replace(sampling, max_tokens=left))


def train_heavy_tailed(project: Project, name: str, *overrides: str) -> RunFiles:
    with mock.patch.object(EpisodeGenerator, "_submit", _heavy_tailed):
        return project.train(*SIZES, f"data.max_response_length={LIMIT}", *overrides, name=name)


def _seeded(seed: int) -> list[str]:
    return [f"data.seed={seed}", f"worker.rollout.seed={seed}"]


def passes(scratch: Path, model: Path, engine: str, device: str) -> dict:
    """Forward passes and tokens per step, over 20 steps in which the weights stay as they are."""
    project, results = Project(scratch / f"passes {engine}", model, [[]] * 500, KEEPS_40_PERCENT), {}
    common = [f"worker.rollout.name={engine}", f"trainer={{device: {device}, max_steps: 20, dump_rollouts: true}}"]
    cases = {"whole": [], "partial": ["algorithm.partial_rollout.enable=true"], "filtering": [FILTERING]}
    for name, overrides in cases.items():
        arguments = (project, name, *common, "worker.actor.optim.lr=0", *overrides)
        # vLLM starts once in a process.
        run = (
            in_fresh_process("rollouts", "train_heavy_tailed", *arguments)[0]
            if engine == "vllm"
            else train_heavy_tailed(*arguments)
        )
        results[name] = {
            "passes": statistics.mean(run.series("perf/generation_passes")),
            "longest_needed": statistics.mean(longest_responses(run)),
            "longest_trained": statistics.mean(run.series("response_length/max")),
            "tokens": statistics.mean(run.series("perf/generated_tokens")),
            "aborted_tokens": statistics.mean(run.series("perf/aborted_tokens")),
        }
        print(
            f"{engine} {name:10}", *(f"{key} {value:.1f}" for key, value in results[name].items()), sep="  ", flush=True
        )
    return results


def partial_learning(scratch: Path, model: Path, device: str) -> dict:
    project, results = Project(scratch / "partial", model, [[]] * 64), {}
    for enable in (False, True):
        for seed in SEEDS:
            settings = [f"algorithm.partial_rollout.enable={enable}", f"trainer={{device: {device}, max_steps: 30}}"]
            run = train_heavy_tailed(project, f"{enable} {seed}", *settings, *_seeded(seed))
            rewards = [statistics.mean(run.series("reward/overall")[start : start + 5]) for start in (5, 15, 25)]
            name = f"{'partial' if enable else 'whole'}, seed {seed}"
            results[name] = {"passes": statistics.mean(run.series("perf/generation_passes")), "rewards": rewards}
            shown = ", ".join(f"{reward:.2f}" for reward in rewards)
            print(
                f"{name:16} passes {results[name]['passes']:.1f}  reward in steps 6-10, 16-20, 26-30: {shown}",
                flush=True,
            )
    return results


def skipping(scratch: Path, model: Path, device: str, lr: float, steps: int) -> dict:
    """The tokens generated until the mean of three steps on the learnable rows first reaches the target."""
    project, results = Project(scratch / f"skipping {lr}", model, [[]] * 32, HALF_TIED), {}
    for filters, skips in itertools.product((False, True), repeat=2):
        name = f"rate {lr}, filtering {filters}, skipping {skips}"
        settings = [f"algorithm={{online_filtering: {filters}, skip_tied: {{enable: {skips}}}}}", *SIZES]
        settings += [f"trainer={{device: {device}, max_steps: {steps}}}", f"worker.actor.optim.lr={lr}"]
        runs = [project.train(*settings, *_seeded(seed), name=f"{filters} {skips} {seed}") for seed in SEEDS]
        results[name] = [_tokens_to_target(run) for run in runs]
        print(f"{name:48} steps and tokens to a reward of {TARGET_REWARD}:", *results[name], flush=True)
    return results


def _tokens_to_target(run: RunFiles) -> tuple[int, int] | None:
    tokens, recent = 0, []
    for line in run.log:
        tokens += line.get("perf/generated_tokens", 0)
        if "reward/letters" in line:
            recent = [*recent[-2:], line["reward/letters"]]
            if statistics.mean(recent) >= TARGET_REWARD:
                return line["step"], tokens
    return None


def study(scratch: Path, device: str, engine: str) -> dict:
    """With vLLM, only the passes: what is learnt does not depend on the engine."""
    model = build("llama", scratch / "tiny")
    results = {"passes": passes(scratch, model, engine, device)}
    if engine == "transformers":
        results["partial rollouts"] = partial_learning(scratch, model, device)
        # Skipping begins in the second epoch, so what it saves depends on how many the learning takes.
        results["skipping, quick learning"] = skipping(scratch, model, device, lr=1e-3, steps=30)
        results["skipping, slow learning"] = skipping(scratch, model, device, lr=2e-4, steps=70)
    return results
