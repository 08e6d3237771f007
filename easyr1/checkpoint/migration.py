"""Reading the trainer's state of any release. No other module makes allowances for old checkpoints."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from easyr1.checkpoint.description import DESCRIPTION, read_description
from easyr1.checkpoint.manifest import read_manifest, replace_state
from easyr1.checkpoint.state import TrainerState, new_method_state, new_sampler_state
from easyr1.config.credentials import without_secrets
from easyr1.config.fields import leaves
from easyr1.config.load import CONFIG_FILE
from easyr1.config.schema import Config

# The defaults that have changed since version 1 was written: the old value, and the new one.
CHANGED_DEFAULTS: dict[str, tuple[Any, Any]] = {
    "data.control_tokens_as_text": (False, True),
    "data.max_overlong_share": (1.0, None),
    "algorithm.use_kl_loss": (False, True),
    "algorithm.kl_penalty": ("kl", "low_var_kl"),
    "algorithm.importance_correction": (False, True),
    "worker.actor.optim.strategy": ("adamw", "adamw_bf16"),
    "worker.critic.optim.strategy": ("adamw", "adamw_bf16"),
}
# These paths are compared by the content of their files, so without that content they say nothing.
BY_FINGERPRINT = ("train_files", "model_path", "tokenizer_path")


def read_state(folder: Path) -> TrainerState:
    """The state in a checkpoint's manifest. The files that the manifest lists are not checked."""
    return migrate(folder, read_manifest(folder))


def migrate(folder: Path, manifest: dict[str, Any]) -> TrainerState:
    """Bring the state in a manifest of any version up to the present one. Nothing is written."""
    stored = manifest["state"]
    if manifest["format_version"] == 1:
        stored = _from_version_1(folder, manifest["step"], stored)
    return TrainerState.from_json(stored)


def amend(folder: Path, **fields: Any) -> None:
    """Replace some fields of the state in a finished checkpoint. An old one is stored in the present version."""
    replace_state(folder, replace(read_state(folder), **fields).to_json())


def detach_from_run_config(folder: Path) -> None:
    """Call it before the run's config file is replaced. The oldest checkpoints take their settings from that file."""
    if "settings" not in read_manifest(folder)["state"]:
        amend(folder)


def _from_version_1(folder: Path, step: int, stored: dict[str, Any]) -> dict[str, Any]:
    """In version 1 every part left out what it had no use for, and the first release recorded no settings."""
    state = TrainerState().to_json()
    state |= {name: value for name, value in stored.items() if name in state}
    state["sampler"] = new_sampler_state() | state["sampler"] if state["sampler"] else None
    state["algorithm"] = new_method_state() | state["algorithm"] if state["algorithm"] else None
    state["gap_strikes"] = stored.get("gap_guard", {}).get("strikes", 0)

    actor = read_description(folder / "actor")
    state["hub_commits"] = {actor.model_path: actor.commit} if actor.commit else {}
    # A run exported its result when it ended.
    has_ended = any(folder.parent.glob("global_step_*/actor/huggingface/*.safetensors"))
    saved = (path.name.removeprefix("global_step_") for path in folder.parent.glob("global_step_*"))
    state["is_last"] = has_ended and not any(int(number) > step for number in saved if number.isdigit())

    if "settings" not in stored:
        return state | {"settings": {"values": _settings_beside(folder)}}
    return state | {"settings": stored["settings"] | {"values": _old_defaults() | stored["settings"]["values"]}}


def _old_defaults() -> dict[str, Any]:
    """A key that did not exist yet had the effect of its default, as that was then."""
    defaults = {key: value for key, _, value in leaves(Config()) if not key.endswith(BY_FINGERPRINT)}
    return defaults | {key: old for key, (old, _) in CHANGED_DEFAULTS.items()}


def _settings_beside(folder: Path) -> dict[str, Any]:
    """The settings of a checkpoint that has none: those in its run's config file, and in its models' descriptions."""
    values: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        nested = json.loads((folder.parent / CONFIG_FILE).read_bytes())
        values = _old_defaults() | {key: value for key, _, _ in leaves(Config()) for value in _look_up(nested, key)}
    values["data.control_tokens_as_text"] = False  # a later release may have replaced that file
    for role in ("actor", "critic"):
        if (folder / role / DESCRIPTION).exists():
            description = read_description(folder / role)
            model = {f"lora.{name}": value for name, value in (description.lora or {"rank": 0}).items()}
            model["override_config"] = description.override_config
            values |= {f"worker.{role}.model.{name}": value for name, value in model.items()}
    return without_secrets({key: value for key, value in values.items() if not key.endswith(BY_FINGERPRINT)})


def _look_up(nested: Any, key: str) -> list[Any]:
    """The value of a dotted key, in a list that is empty if there is none."""
    for name in key.split("."):
        if not isinstance(nested, dict) or name not in nested:
            return []
        nested = nested[name]
    return [nested]
