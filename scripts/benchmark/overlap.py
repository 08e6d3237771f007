"""What one step of overlap gives in speed, and what it costs in learning."""

import statistics
from pathlib import Path

import easyr1
from benchmark.ours import settings
from benchmark.workloads import Workload, decoder, prepare
from tests.support.runs import Project, RunFiles
from tests.support.tiny_models import build

# Sized so that generation and the update take about as long, on one core each.
BALANCED = Workload(
    "text", "a Llama of 7M random weights", "llama", decoder(256, 6, 4, 2, 1024, 4096) | {"head_dim": 64},
    prompts=4, lengths=(96, 96), pack_tokens=1024,
)  # fmt: skip
SEPARATE = ["worker.hybrid_engine=false", "trainer.n_gpus_per_node=2"]
LAYOUTS = {"offset 0": SEPARATE, "offset 1": [*SEPARATE, "synchronizer.sync_offset=1"], "shared": []}
STEPS, WARM_UP, LEARNING_STEPS = 12, 3, 30
FIGURES = [
    "timing_s/step",
    "timing_s/gen",
    "timing_s/update_actor",
    "perf/engine_idle_share",
    "perf/trainer_idle_share",
]


def study(scratch: Path, device: str) -> dict:
    model, results = prepare(BALANCED, scratch, STEPS, device, offline=True), {}
    for name, layout in LAYOUTS.items():
        run = RunFiles(scratch / name)
        both = ["trainer.n_gpus_per_node=2"] * (device == "cuda")  # on a CPU, one worker has both cores
        config = settings(BALANCED, model, scratch, STEPS, device)
        easyr1.train(config, [f"trainer.save_checkpoint_path={run.folder}", *both, *layout])
        steady = {figure: run.series(figure)[WARM_UP:-1] for figure in FIGURES}  # the last step overlaps nothing
        results[name] = {figure: statistics.median(values) for figure, values in steady.items() if values}
        print(f"{name:9}", *(f"{figure} {value:.2f}" for figure, value in results[name].items()), sep="  ", flush=True)
    results["speedup"] = results["offset 0"]["timing_s/step"] / results["offset 1"]["timing_s/step"]
    print(f"Offset 1 is {results['speedup']:.2f}x as fast as offset 0.", flush=True)

    project = Project(scratch / "learning", build("llama", scratch / "tiny"))
    for name in ("shared", "offset 1"):
        results[name]["rewards"] = ends = []
        for seed in (1, 2, 3):
            common = [f"worker.rollout.seed={seed}", f"data.seed={seed}", f"trainer.max_steps={LEARNING_STEPS}"]
            run = project.train(*common, f"trainer.device={device}", *LAYOUTS[name], name=f"{name} {seed}")
            rewards = run.series("reward/overall")
            ends.append([statistics.mean(rewards[start : start + 5]) for start in (0, 10, LEARNING_STEPS - 5)])
        print(
            f"{name:9} reward in the first, third and last five steps:",
            *(", ".join(f"{x:.2f}" for x in each) for each in ends),
            sep="  ",
        )
    return results
