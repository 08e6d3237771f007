"""Whole runs on tiny models, in this process or through the real command."""

import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import psutil
import torch
import yaml
from PIL import Image

import easyr1
from easyr1.checkpoint import manifest, tensors
from tests.support import preloaded

ROOT = Path(__file__).parents[2]
REWARD = '''
def score(items):
    """The share of lower-case letters. A tiny random model writes some, and can learn to write more."""
    shares = [sum("a" <= c <= "z" for c in item["response"]) / item["response_length"] for item in items]
    return [{"overall": share, "accuracy": float(share > 0.2)} for share in shares]
'''
TEXT_ROWS = [[]] * 8
MIXED_ROWS = [["image"], [], ["video"], ["image", "image"], [], ["video", "image"], ["image"], []]


def write_clip(path, frames, rate=3):
    import av

    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=rate, width=frames.shape[2], height=frames.shape[1])
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())


def write_table(path, mixes, frame_lists=False):
    rng, media = np.random.default_rng(len(mixes)), path.parent / "media"
    media.mkdir(exist_ok=True)
    rows = []
    for number, kinds in enumerate(mixes):
        row = {"prompt": f"Row {number}. " + "Look: " * (number % 4), "answer": str(number), "images": [], "videos": []}
        for place, kind in enumerate(kinds):
            name, (height, width) = f"{path.stem}-{number}-{place}", 2 * rng.integers(28, 50, 2)
            frames = rng.integers(0, 256, (1 if kind == "image" else 13, height, width, 3), dtype=np.uint8)
            if kind == "image" or frame_lists:
                files = [str(media / f"{name}-{index}.png") for index in range(len(frames[:6]))]
                for frame, file in zip(frames, files, strict=False):
                    Image.fromarray(frame).save(file)
                row[f"{kind}s"].append(files[0] if kind == "image" else files)
            else:
                write_clip(media / f"{name}.mp4", frames)
                row["videos"].append(str(media / f"{name}.mp4"))
            row["prompt"] += f"<{kind}> and "
        rows.append(row)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Project:
    """A user's folder: a table, a reward and a config. Each run in it has a name."""

    def __init__(self, folder, model, rows=TEXT_ROWS, reward=REWARD, frame_lists=False):
        self.folder, self.config, self.model = Path(folder), Path(folder) / "config.yaml", model
        self.folder.mkdir(parents=True, exist_ok=True)
        self.tag = uuid.uuid4().hex  # in the environment of every process that its commands start
        (self.folder / "reward.py").write_text(reward)
        write_table(self.folder / "train.jsonl", rows, frame_lists)
        write_table(self.folder / "val.jsonl", rows[:5], frame_lists)
        data = {"train_files": "train.jsonl", "rollout_batch_size": 4, "max_response_length": 6, "min_pixels": None}
        actor = {"global_batch_size": 4, "model": {"model_path": str(model)}, "optim": {"lr": 1e-3}}
        rollout = {"n": 4, "name": "transformers"}
        values = {
            "data": data,
            "algorithm": {"disable_kl": True},
            "worker": {"actor": actor, "rollout": rollout, "reward": {"reward_function": "reward.py:score"}},
            "trainer": {"max_steps": 2, "device": "cpu"},
        }
        self.config.write_text(yaml.safe_dump(values))

    def run(self, name):
        return RunFiles(self.folder / name)

    def train(self, *overrides, name="run"):
        easyr1.train(self.config, [f"trainer.save_checkpoint_path={self.folder / name}", *overrides])
        return self.run(name)

    def start(self, *overrides, name="run", env=None, program=("-m", "easyr1.main"), cold=False):
        """Start the command. With `cold`, it has real interpreters and not forks, and no shared Ray cluster."""
        arguments = [f"config={self.config}", f"trainer.save_checkpoint_path={self.folder / name}", *overrides]
        left_out = (preloaded.RAY_JOB_CONFIG, "RAY_ADDRESS") if cold else ()
        inherited = {name: value for name, value in os.environ.items() if name not in left_out}
        env = {**inherited, "PYTHONPATH": str(ROOT), "EASYR1_TEST_TAG": self.tag, **(env or {})}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        python = [sys.executable] if cold else preloaded.python()
        return subprocess.Popen([*python, *program, *arguments], cwd=self.folder, env=env, **options)

    def command(self, *overrides, name="run", **options):
        process = self.start(*overrides, name=name, **options)
        run = self.run(name)
        run.output = process.communicate()[0]
        assert process.returncode == 0, run.output
        assert "nanobind: leaked" not in run.output  # Triton's report at exit
        return run

    def processes(self):
        """Ray's workers overwrite their environment with their title, so descendants count too."""
        tagged = [
            each
            for each in psutil.process_iter(["environ", "status"])
            if (each.info["environ"] or {}).get("EASYR1_TEST_TAG") == self.tag
        ]
        return alive({*tagged, *(child for each in tagged for child in children(each))})


def children(process):
    try:
        return process.children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def alive(processes):
    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [each for each in processes if runs(each)]


def wait_for(condition, seconds=300, process=None):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def flatten(nested, prefix=""):
    flat = {}
    for name, value in nested.items():
        flat |= flatten(value, f"{prefix}{name}/") if isinstance(value, dict) else {prefix + name: value}
    return flat


class RunFiles:
    def __init__(self, folder):
        self.folder = folder

    @property
    def log(self):
        return [flatten(json.loads(line)) for line in (self.folder / "experiment_log.jsonl").read_text().splitlines()]

    def series(self, name):
        return [line[name] for line in self.log if name in line]

    @property
    def untimed_log(self):
        return [{k: v for k, v in line.items() if not k.startswith(("timing", "perf/"))} for line in self.log]

    @property
    def steps(self):
        names = (path.name.removeprefix("global_step_") for path in self.folder.glob("global_step_*"))
        return sorted(int(name) for name in names if name.isdigit())

    @property
    def responses(self):
        """With `trainer.dump_rollouts`."""
        from easyr1.tracking.rollout_dump import read_rollouts

        return [
            (g.step, g.split, g.task_id, [each["response"] for each in g.inputs]) for g in read_rollouts(self.folder)
        ]

    def tensors(self, step=None, role="actor"):
        folder = self.folder / f"global_step_{step or self.steps[-1]}" / role
        if not folder.exists():
            return {}
        stored = tensors.read_metadata(folder).state_dict_metadata
        state = {name: torch.empty(each.size, dtype=each.properties.dtype) for name, each in stored.items()}
        tensors.load(state, folder, None)
        return state

    def gradients(self, step=None, role="actor"):
        """AdamW's first moment: a running mean of the gradients so far."""
        return {name: each for name, each in self.tensors(step, role).items() if name.endswith(".exp_avg")}


def assert_identical(run, expected):
    assert run.untimed_log == expected.untimed_log
    assert run.tensors()
    for role in ("actor", "critic"):
        torch.testing.assert_close(run.tensors(role=role), expected.tensors(role=role), atol=0, rtol=0)


def as_version_1(checkpoint, edit=lambda state: None):
    """Rewrite a checkpoint's manifest as an earlier release would have written it."""
    content = manifest.read_manifest(checkpoint)
    for name in ("hub_commits", "is_last", "automatic_steps", "gap_strikes"):
        del content["state"][name]
    for name in ("total_steps", "applied_columns"):
        del content["state"]["settings"][name]
    edit(content["state"])
    manifest._write(checkpoint, content | {"format_version": 1})


def remove_exports(run):
    """So that pruning may take these checkpoints. It leaves one that holds a run's result."""
    for weights in run.folder.glob("global_step_*/actor/huggingface/*.safetensors"):
        weights.unlink()
    return run
