"""Gathers what runs have logged, and puts it in one page with the scripts that draw it."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from easyr1.config.credentials import without_secrets
from easyr1.config.load import CONFIG_FILE
from easyr1.files import write_atomically
from easyr1.messages import UserError, warn_once
from easyr1.tracking.files import plain
from easyr1.tracking.history import INPUTS_FILE, LOG_FILE, flatten, read_history
from easyr1.tracking.outcomes import PromptOutcome, describe_outcome, read_outcomes
from easyr1.tracking.report.comparison import comparison_data
from easyr1.tracking.rollout_dump import read_rollouts
from easyr1.tracking.samples import read_samples
from easyr1.tracking.stopwatch import CLOCK_FILE

REPORT_FILE = "report.html"
STAGES_FILE = "stages.json"  # in the folder of a run with stages
RESULTS_FILE = "results.json"  # in the folder of an evaluation
_TRACKER_FILE = "checkpoint_tracker.json"  # as in checkpoint/run_folder.py, which would bring in torch
SCRIPTS = ("elements.js", "chart.js", "curves.js", "time.js", "media.js", "groups.js", "prompts.js", "main.js")


def write_report(runs: Sequence[Path], target: Path) -> None:
    """Write the page for one or more runs. Each is a run's folder or log file, or the folder of an evaluation."""
    evaluated = [run for run in runs if (run / RESULTS_FILE).exists()]
    runs = [stage for run in runs if run not in evaluated for stage in logged_stages(run) or [run]]
    data: dict[str, Any] = {"runs": [], "evaluations": []}
    snapshots = []
    for name, run in zip(short_names(runs), runs, strict=True):
        data["runs"].append({"name": name, **_read_run(run)})
        for step, outcomes in read_outcomes(run.parent if run.is_file() else run).items():
            snapshots.append((f"{name}, step {step}" if len(runs) > 1 else f"step {step}", outcomes))
    for folder in evaluated:
        results = _read_object(folder / RESULTS_FILE)
        if results.get("version") != 1:
            raise UserError(f"{folder / RESULTS_FILE} is not a result of this release's `easyr1 eval`.")
        data["evaluations"].append({name: results[name] for name in ("models", "tables", "legend")})
        snapshots += [(model["label"], _dumped_outcomes(folder / model["responses"])) for model in results["models"]]
    data["comparison"] = comparison_data(snapshots)
    script = "\n".join(map(_asset, SCRIPTS))
    page = Template(_asset("page.html")).substitute(
        style=_asset("style.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a "<", no text can end the element that holds it.
        data=json.dumps(plain(data), separators=(",", ":")).replace("<", "\\u003c"),
    )
    write_atomically(target, page.encode())


def listed_stages(run: Path) -> list[Path]:
    """The folders of a run's stages, begun or not. A run without stages has none."""
    return [run / name for name in _read_object(run / STAGES_FILE).get("stages", [])]


def logged_stages(run: Path) -> list[Path]:
    """Those of a run's stages that have logged a step."""
    return [stage for stage in listed_stages(run) if read_history(stage / LOG_FILE)]


def _dumped_outcomes(folder: Path) -> list[PromptOutcome]:
    return [
        describe_outcome(group.step, group.split, group.task_id, group.inputs + group.failed, group.scores)
        for group in read_rollouts(folder)
    ]


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _read_run(run: Path) -> dict[str, Any]:
    """One run's data, as the scripts take it. Each of `metrics` is [steps], with None where a step lacks it."""
    folder, log_file = (run.parent, run) if run.is_file() else (run, run / LOG_FILE)
    records, samples = read_history(log_file), read_samples(folder)
    if not records and (run.is_file() or not samples):
        nearby = sorted(path.parent for depth in ("*", "*/*") for path in run.glob(f"{depth}/{LOG_FILE}"))
        fix = f"Did you mean {nearby[0]}?" if nearby else f"Name a run folder that has steps in its {LOG_FILE}."
        raise UserError(f"{run} {'has no logged steps' if run.exists() else 'does not exist'}. {fix}")
    names = dict.fromkeys(name for record in records for name in record if name != "step")
    return {
        "steps": [record["step"] for record in records],
        "metrics": {name: [_rounded(record.get(name)) for record in records] for name in names},
        "not_finite": {name: steps for name in names if (steps := _steps_not_finite(records, name))},
        "clock": _read_object(folder / CLOCK_FILE),
        "config": flatten(without_secrets(_read_object(folder / CONFIG_FILE)), "."),
        "changes": _read_object(folder / INPUTS_FILE).get("settings_history", []),
        "best": _best_step(folder, records),
        "samples": samples,
    }


def _steps_not_finite(records: list[dict[str, Any]], name: str) -> list[int]:
    """Our log has null for such a value, and EasyR1's has NaN."""
    return [record["step"] for record in records if name in record and plain(record[name]) is None]


def _rounded(value: Any) -> float | None:
    return float(f"{value:.6g}") if isinstance(value, int | float) else None


def _best_step(folder: Path, records: list[dict[str, Any]]) -> int | None:
    """The best step that the run recorded. Without checkpoints, the first of the highest scores after step 0."""
    if tracker := _read_object(folder / _TRACKER_FILE):
        return tracker.get("best_global_step")
    scored = [record for record in records if record.get("val/reward_score") is not None]
    candidates = [record for record in scored if record["step"]] or scored
    return max(candidates, key=lambda record: record["val/reward_score"])["step"] if candidates else None


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())} if path.exists() else {}
    except (ValueError, TypeError):
        warn_once(f"{path} is not a JSON object, so the report leaves it out.")
        return {}


def short_names(runs: Sequence[Path]) -> list[str]:
    """The shortest endings of the paths that tell the runs apart."""
    paths = [(run.parent if run.name == LOG_FILE else run).resolve() for run in runs]
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*path.parts[-depth:])) for path in paths]
