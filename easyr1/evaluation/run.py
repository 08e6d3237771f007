"""A whole evaluation, in its folder.

    results.json, results.csv, results.md, report.html     of the latest command
    responses/<hash>/rollouts/                             each model's responses, under a hash of all that decides them

So the same command again generates only what is missing, and one with other settings overwrites no response.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from easyr1.config.fields import overridden
from easyr1.config.on_resume import CHANGE_OF, Change
from easyr1.config.schema import Config
from easyr1.data.dataset import TaskSet, load_datasets
from easyr1.data.nested import cell_of
from easyr1.engines.registry import engine_type, load_prompt_format
from easyr1.evaluation import tables
from easyr1.evaluation.generating import EvaluationProgress, generate
from easyr1.evaluation.models import StoredModel, find_model
from easyr1.evaluation.results import read_results, result_rows
from easyr1.files import write_atomically
from easyr1.messages import UserError, log, warn_once
from easyr1.models.source import hub_commits
from easyr1.tracking.files import encode, plain
from easyr1.tracking.report.page import REPORT_FILE, RESULTS_FILE, short_names, write_report
from easyr1.training.child import call_in_child
from easyr1.training.settings import Settings
from easyr1.training.validation import validation_spec

VERSION = 1
# Beside the keys that change scores, these change which responses are sampled, or how a resume cuts its batches.
_ALSO_DECIDE = ["name", "dtype", "engine_kwargs", "n", "seed", "val_override_config.n", "val_override_config.seed"]
_ALSO_DECIDE = [f"worker.rollout.{name}" for name in _ALSO_DECIDE] + ["data.val_batch_size", "data.rollout_batch_size"]
_ALSO_DECIDE += ["worker.actor.model.override_config", "worker.actor.model.tokenizer_path"]


def run_evaluation(config: Config, names: Sequence[str], columns: Sequence[str], output: Path | None) -> dict[str, Any]:
    """Evaluate these models, or the config's own. Returns the content of `results.json`."""
    folder = (output or Path(config.run_folder) / "evaluation").expanduser().absolute()
    models = [find_model(name) for name in dict.fromkeys(names or [config.worker.actor.model.model_path])]
    columns = list(dict.fromkeys(columns))
    if config.data.control_tokens_as_text is None:
        config.data.control_tokens_as_text = True
    folders = [folder / "responses" / _identity(config, model, columns) for model in models]
    pending = {own: model for model, own in zip(models, folders, strict=True) if not _is_done(own)}
    for model, own_folder in zip(models, folders, strict=True):
        if own_folder not in pending:
            log.info(
                f"Reusing the responses and scores of {model.name}. If a file that the reward imports has changed, "
                f"delete {own_folder}."
            )
    for number, (own_folder, model) in enumerate(pending.items(), 1):
        commits = hub_commits(overridden(config, model.processor_overrides(config)))
        try:
            if number < len(pending) and config.world_size == 1 and engine_type(config).starts_once:
                call_in_child(generate, config, model, own_folder, commits)
            else:
                generate(config, model, own_folder, commits)
        except UserError as error:
            if EvaluationProgress(own_folder).state["sets"]:
                error.add_note("The same command again goes on from the last whole batch.")
            raise

    labels, n = _labels(models), validation_spec(config).n
    by_label = {label: read_results(own, columns) for label, own in zip(labels, folders, strict=True)}
    rows = result_rows(by_label, columns, n)
    if any(row.get("paired_prompts", row["prompts"]) != row["prompts"] for row in rows):
        warn_once("The models could not all take the same rows. Differences are over those that both could.")
    described = [
        {
            "label": label,
            "name": model.name,
            "path": model.path,
            "step": model.step,
            "responses": str(own.relative_to(folder)),
        }
        for label, model, own in zip(labels, models, folders, strict=True)
    ]
    shown = tables.result_tables(rows)
    results = {"version": VERSION, "folder": str(folder), "models": described, "n": n, "results": rows}
    results = plain(results | {"tables": [table._asdict() for table in shown], "legend": tables.LEGEND})
    write_results(results, folder / RESULTS_FILE)
    write_atomically(folder / "results.csv", encode(tables.as_csv(rows)))
    write_atomically(folder / "results.md", encode(tables.as_markdown(shown, described)))
    write_report([folder], folder / REPORT_FILE)
    log.info(f"Results, responses and {REPORT_FILE}: {folder}")
    return dict(results)


def write_results(results: dict[str, Any], path: Path) -> None:
    try:
        write_atomically(path, encode(json.dumps(results, indent=2, ensure_ascii=False) + "\n"))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Name another place.") from None


def _is_done(folder: Path) -> bool:
    return bool(EvaluationProgress(folder).state["is_done"])


def _identity(config: Config, model: StoredModel, columns: list[str]) -> str:
    """A hash of all that decides a model's responses and scores. The rows are checked here, before any weights load."""
    config = overridden(config, model.processor_overrides(config))
    prompt_format = load_prompt_format(config)
    datasets = load_datasets(config, prompt_format)
    _require_columns(datasets.validation, columns)
    settings = Settings.of(config, datasets, prompt_format, model.fingerprint)
    keys = [key for key, change in CHANGE_OF.items() if change is Change.SCORES and key.startswith(("data", "worker"))]
    decisive = {key: settings.contents.get(key, settings.values[key]) for key in keys + _ALSO_DECIDE}
    identity = [model.fingerprint, model.step, prompt_format.chat_template, list(datasets.validation), decisive]
    return xxhash.xxh3_64_hexdigest(json.dumps(identity, sort_keys=True).encode())


def _require_columns(sets: dict[str, TaskSet], columns: list[str]) -> None:
    for column in columns:
        if not any(cell_of(task.columns, column) is not None for tasks in sets.values() for task in tasks):
            known = ", ".join(dict.fromkeys(name for tasks in sets.values() for name in tasks[0].columns))
            raise UserError(f"--by {column}: no validation row has that column. They have {known}.")


def _labels(models: list[StoredModel]) -> list[str]:
    """Short names that tell the models apart. A run has the step that was taken from it."""
    paths = [Path(model.name).expanduser() for model in models]
    labels: list[str] = []
    for name, model in zip(short_names(paths), models, strict=True):
        is_run = model.kind == "checkpoint" and "global_step" not in model.name
        label = f"{name} (step {model.step})" if is_run else name
        labels.append(f"{label} #{len(labels) + 1}" if label in labels else label)
    return labels
