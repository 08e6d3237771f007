"""A workload on easyr1's real training loop."""

import itertools
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import easyr1
from benchmark.workloads import LEARNING_RATE, Workload
from easyr1.engines.transformers import sampling
from easyr1.training.progress import Progress
from easyr1.training.saving import Saver


def settings(workload: Workload, model: str, folder: Path, steps: int, device: str) -> dict:
    return {
        "data": {
            "train_files": str(folder / "rows.jsonl"),
            "rollout_batch_size": workload.prompts,
            "max_prompt_length": 32768,
            "max_response_length": workload.lengths[1],
            "shuffle": False,
            "min_pixels": None,
            "max_pixels": 512 * 512,
        },
        "algorithm": {"disable_kl": True},
        "worker": {
            "actor": {
                "global_batch_size": workload.prompts,
                "max_tokens_per_pack": workload.pack_tokens,
                "optim": {"lr": LEARNING_RATE},
                "model": {
                    "model_path": model,
                    "freeze_vision_tower": workload.frozen_tower,
                    "enable_gradient_checkpointing": workload.checkpointing,
                },
            },
            "rollout": {"name": "transformers", "n": workload.n, "ignore_eos": True},
            "reward": {"reward_function": f"{Path(__file__).with_name('reward.py')}:score"},
        },
        "trainer": {"max_steps": steps, "device": device, "n_gpus_per_node": 1, "logger": ["file"]},
    }


def run(workload: Workload, model: str, folder: Path, steps: int, device: str, overrides: Sequence[str] = ()) -> list:
    """One record per step. Only the responses' lengths are set from outside, and the final save is left out."""
    lengths, start = itertools.cycle(workload.response_lengths()), sampling.GrowingResponse.__init__

    def with_length(response: sampling.GrowingResponse, *arguments: object) -> None:
        start(response, *arguments)
        response.limit = next(lengths)

    with (
        tempfile.TemporaryDirectory() as run_folder,
        mock.patch.object(sampling.GrowingResponse, "__init__", with_length),
        mock.patch.object(Progress, "save_is_due", return_value=False),
        mock.patch.object(Saver, "export"),
    ):
        config = settings(workload, model, folder, steps, device)
        easyr1.train(config, [f"trainer.save_checkpoint_path={run_folder}", *overrides])
        lines = [json.loads(line) for line in (Path(run_folder) / "experiment_log.jsonl").read_text().splitlines()]
    return [_record(workload, line) for line in lines]


def _record(workload: Workload, line: dict) -> dict:
    times, perf = line["timing_s"], line["perf"]
    return {
        "step_s": times["step"],
        "generate_s": times["gen"],
        "update_s": times["update_actor"],
        "other_s": times["step"] - times["gen"] - times["update_actor"],
        "generated_tokens": round(line["response_length"]["mean"] * workload.prompts * workload.n),
        "prompt_tokens": line["prompt_length"]["mean"],
        "logprob_gap": line["rollout"]["logprob_gap_mean"],
        **{name: perf[name] for name in ("tflops_actor", "mfu_actor", "max_memory_allocated_gb") if name in perf},
    }
