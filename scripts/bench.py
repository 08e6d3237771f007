"""Time easyr1, alone or beside TRL, or run a recipe in a folder of its own. docs/performance.md has the method.

python scripts/bench.py --peer trl --json results.json
python scripts/bench.py --study ablations
python scripts/bench.py --study cost
python scripts/bench.py run RECIPE [key=value ...]
"""

import argparse
import dataclasses
import datetime
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmark.fresh import in_fresh_process

ROOT = Path(__file__).resolve().parents[1]
PEER, PEER_FOLDER = "trl==1.20.0", ROOT / ".venv-trl"
sys.path[1:1] = [str(ROOT)]
sys.path.append(str(PEER_FOLDER))


def install(peer: bool) -> None:
    """Go on in the project's own environment, unless this Python has all it takes."""
    if not all(importlib.util.find_spec(name) for name in ("torch", "transformers", "omegaconf")):
        subprocess.run(["make", "--no-print-directory", "-C", ROOT, ".venv/installed"], check=True)
        os.execv(ROOT / ".venv/bin/python", [str(ROOT / ".venv/bin/python"), *sys.argv])
    if peer and not importlib.util.find_spec("trl"):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", PEER_FOLDER, PEER]
        subprocess.run(pip, check=True)


def run_recipe(recipe: str, overrides: list[str]) -> int:
    import yaml

    from easyr1.cli.main import main
    from easyr1.config.load import build_config
    from easyr1.messages import UserError

    file = Path(recipe) if Path(recipe).is_file() else ROOT / "examples" / f"{recipe.removesuffix('.yaml')}.yaml"
    folder = Path("runs", datetime.datetime.now().strftime("%Y%m%d-%H%M%S")).absolute()
    try:
        config = build_config(file, [*overrides, f"trainer.save_checkpoint_path={folder}"])
    except UserError as error:
        sys.exit(str(error))
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(dataclasses.asdict(config), sort_keys=False))
    return main(["train", f"config={folder / 'config.yaml'}"])


def summary(records: list[dict], host_memory: float) -> dict:
    times = [record["step_s"] for record in records]
    medians = {name: statistics.median(record[name] for record in records) for name in records[0]}
    peak = max(record.get("max_memory_allocated_gb", host_memory) for record in records)
    return medians | {"step_s_min": min(times), "step_s_max": max(times), "steps": len(times), "peak_memory_gb": peak}


def compare(workload, folder: Path, options: argparse.Namespace, device: str) -> dict:
    warm_up, steps = 1, options.steps + 1
    model, _ = in_fresh_process("workloads", "prepare", workload, folder, steps, device, options.offline)
    # With a frozen tower, a second epoch shows the feature cache. It is kept out of the speedup.
    records, memory = in_fresh_process(
        "ours", "run", workload, model, folder, steps * (1 + workload.frozen_tower), device
    )
    ours = summary(records[warm_up:steps], memory)
    result = {"about": workload.about, "prompts": workload.prompts, "n": workload.n, "easyr1": ours}
    if records[steps:]:
        result["easyr1_later_epochs"] = summary(records[steps:], memory)
    line = f"{workload.name:6} easyr1 {ours['step_s']:.2f} s, {ours['peak_memory_gb']:.1f} GB"
    if options.peer:
        records, memory = in_fresh_process("peer", "run", workload, model, folder, steps, device, options.peer_vllm)
        result["trl"] = peer = summary(records[warm_up:], memory)
        if peer["generated_tokens"] != ours["generated_tokens"]:
            sys.exit(f"{workload.name}: TRL made {peer['generated_tokens']} tokens, easyr1 {ours['generated_tokens']}.")
        result["speedup"] = peer["step_s"] / ours["step_s"]
        line += f"; TRL {peer['step_s']:.2f} s, {peer['peak_memory_gb']:.1f} GB; {result['speedup']:.2f}x"
    print(line, flush=True)
    return result


def main() -> int:
    if sys.argv[1:2] == ["run"] and sys.argv[2:]:
        install(peer=False)
        return run_recipe(sys.argv[2], sys.argv[3:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", choices=["trl"], help="also run this trainer")
    parser.add_argument("--peer-vllm", action="store_true", help="let TRL generate with colocated vLLM")
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument(
        "--workloads", nargs="+", choices=["image", "video", "text", "recurrent"], default=["image", "video", "text"]
    )
    parser.add_argument("--steps", type=int, default=3, help="timed steps per trainer")
    parser.add_argument("--offline", action="store_true", help="random weights of the same sizes, instead of downloads")
    parser.add_argument(
        "--study",
        choices=["ablations", "scaling", "overlap", "rollouts", "cost", "generation", "rank"],
        help="measure this instead. generation is the cost study without the learner.",
    )
    parser.add_argument(
        "--engine", choices=["transformers", "vllm"], default="transformers", help="for --study rollouts"
    )
    options = parser.parse_args()
    if options.engine != "transformers" and options.study != "rollouts":
        parser.error("--engine is for --study rollouts.")
    if options.peer_vllm and not (options.peer and importlib.util.find_spec("vllm")):
        parser.error("--peer-vllm needs --peer trl, and a Python with vLLM, as .venv-vllm has.")
    install(bool(options.peer))
    from benchmark import workloads

    from easyr1.config.hardware import count_gpus
    from easyr1.host_memory import use_huge_pages
    from easyr1.messages import quiet_libraries

    quiet_libraries()
    if not count_gpus():
        use_huge_pages()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    options.offline |= os.environ.get("HF_HUB_OFFLINE", "0") != "0"
    device = "cuda" if count_gpus() else "cpu"
    if options.study == "rank" and device == "cpu":
        parser.error("--study rank needs a GPU. --study cost counts the same steps without one.")
    sized = workloads.GPU if device == "cuda" else workloads.CPU
    chosen, results = {name: sized[name] for name in options.workloads}, {}

    def write() -> None:
        if options.json:
            options.json.write_text(json.dumps(results, indent=2) + "\n")

    with tempfile.TemporaryDirectory() as scratch:
        if options.study:
            from benchmark import overlap, rollouts, studies

            if options.study == "ablations":
                results = studies.ablations(chosen, Path(scratch), options.steps + 1, device, options.offline)
            elif options.study == "cost":
                from benchmark.cost.study import study

                results = study(Path(scratch))
            elif options.study == "generation":
                from benchmark.cost.generation import study

                results = study(Path(scratch), learner_seconds={})
            elif options.study == "rank":
                from benchmark.one_rank import study

                results = study(Path(scratch), options.steps)
            elif options.study == "rollouts":
                results = rollouts.study(Path(scratch), device, options.engine)
            elif options.study == "overlap":
                results = overlap.study(Path(scratch), device)
            else:
                results = studies.scaling(sized["video"], Path(scratch), device)
            write()
            return 0
        rate, _ = in_fresh_process("studies", "matmul_rate", device)
        for name, workload in chosen.items():
            results[name] = result = compare(workload, Path(scratch, name), options, device)
            result |= {"device": device, "matmul_tflops": rate}
            result["update_share_of_matmul_rate"] = result["easyr1"]["tflops_actor"] / rate
            write()
    return 0


if __name__ == "__main__":
    sys.exit(main())
