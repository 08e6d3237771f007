"""A run's settings as its checkpoints record them, and what has changed between two such records."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from easyr1.checkpoint.description import DESCRIPTION, model_fingerprint, read_description
from easyr1.checkpoint.run_folder import Checkpoint
from easyr1.config.credentials import comparable, without_secrets
from easyr1.config.fields import leaves
from easyr1.config.load import CONFIG_FILE
from easyr1.config.on_resume import CHANGE_OF, FILE_KEYS, LIMIT_DRAWS, SCRIPT_KEYS, Change
from easyr1.config.schema import CRITIC_ESTIMATORS, Config
from easyr1.config.sets import SETS_KEYS, entries_of
from easyr1.data.dataset import Datasets
from easyr1.models.prompt_format import PromptFormat
from easyr1.models.source import local_folder
from easyr1.plugins import split_spec
from easyr1.tracking.files import plain
from easyr1.tracking.history import flatten

_BESIDE_WEIGHTS = re.compile("max_position_embeddings|dropout|use_cache|(bos|eos|pad)_token_id|attn_implementation")
_BY_FINGERPRINT = ("train_files", "model_path", "tokenizer_path")
_PATHS = (*SCRIPT_KEYS, *FILE_KEYS, *_BY_FINGERPRINT, "val_files")
_CHANGED_DEFAULTS = {  # the old value, and the new one
    "data.max_overlong_share": (1.0, None),
    "algorithm.use_kl_loss": (False, True),
    "algorithm.kl_penalty": ("kl", "low_var_kl"),
    "algorithm.importance_correction": (False, True),
    "worker.actor.optim.strategy": ("adamw", "adamw_bf16"),
    "worker.critic.optim.strategy": ("adamw", "adamw_bf16"),
}


@dataclass(frozen=True)
class Settings:
    values: dict[str, Any]  # by dotted key, without credentials
    contents: dict[str, str]  # a hash of what a key's files hold, or of kwargs that `values` shows only in part
    total_steps: int | None = None
    applied_columns: list[str] | None = None  # such as `system`. None if the release that recorded it ignored them.

    @classmethod
    def of(
        cls, config: Config, datasets: Datasets, prompt_format: PromptFormat, model: str, total_steps: int
    ) -> "Settings":
        """`model` is the base model's fingerprint."""
        values = without_secrets(plain({key: value for key, _, value in leaves(config)}))
        contents = {key: _hash_of_files(key, value) for key, _, value in leaves(config) if _names_files(key, value)}
        kwargs = ((key, value) for key, _, value in leaves(config) if key.endswith("kwargs"))
        contents |= {key: _hash(comparable(plain(value))) for key, value in kwargs}
        contents["data.train_files"] = datasets.train.fingerprint
        contents["data.val_files"] = _hash(sorted(tasks.fingerprint for tasks in datasets.validation.values()))
        for sets_key in SETS_KEYS:
            contents[f"data.{sets_key}"] += _hash_of_entries(config, f"data.{sets_key}.")
        contents["worker.reward.functions"] = _hash_of_entries(config, "worker.reward.functions.")
        if config.uses_teacher:
            contents["worker.teacher.model_path"] = model_fingerprint(local_folder(config.worker.teacher.model_path))
        contents["worker.actor.model.model_path"] = model
        vocabulary = _hash(sorted(prompt_format.tokenizer.get_vocab().items()))
        contents |= dict.fromkeys(
            ["worker.actor.model.tokenizer_path", "worker.critic.model.tokenizer_path"], vocabulary
        )
        if config.uses_critic:
            critic = local_folder(config.worker.critic.model.model_path)
            contents["worker.critic.model.model_path"] = model_fingerprint(critic)
        columns = {column for tasks in datasets.by_name.values() for column in tasks.applied_columns}
        return cls(values, contents, total_steps, sorted(columns))

    @classmethod
    def recorded_in(cls, checkpoint: Checkpoint) -> "Settings":
        """A checkpoint's settings. Version 0.1 recorded none, so its run's config file and its description stand in."""
        state = checkpoint.state or {}
        if checkpoint.state is None:
            return cls({}, {})
        # A key that did not exist yet had the effect of its default, as that was then.
        defaults = {key: plain(value) for key, _, value in leaves(Config()) if not key.endswith(_BY_FINGERPRINT)}
        defaults |= {key: old for key, (old, _) in _CHANGED_DEFAULTS.items()}
        if "settings" in state:
            return cls(**state["settings"] | {"values": defaults | state["settings"]["values"]})
        values: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            stored = json.loads((checkpoint.path.parent / CONFIG_FILE).read_bytes())
            values = defaults | {key: value for key in CHANGE_OF for value in _look_up(stored, key)}
        for role in ("actor", "critic"):
            if role == "actor" or (checkpoint.path / role / DESCRIPTION).exists():
                description = read_description(checkpoint.path / role)
                model = {f"lora.{name}": value for name, value in (description.lora or {"rank": 0}).items()}
                model["override_config"] = description.override_config
                values |= {f"worker.{role}.model.{name}": value for name, value in model.items()}
        # Without their contents, these paths could not tell a moved file from another.
        values = {key: value for key, value in values.items() if not key.endswith(_BY_FINGERPRINT)}
        return cls(without_secrets(values) | {"data.control_tokens_as_text": False}, {})


@dataclass(frozen=True)
class Difference:
    key: str
    old: Any
    new: Any
    kind: Change
    is_from_upgrade: bool = False  # a newer easyr1 brings it about, with the same config

    def __str__(self) -> str:
        cause = " (new in this release of easyr1: see CHANGELOG.md)" if self.is_from_upgrade else ""
        if self.old == self.new:
            return f"{self.key}: {_shown(self.new)} has been edited{cause}"
        return f"{self.key}: {_shown(self.old)} -> {_shown(self.new)}{cause}"


def differences(old: Settings, new: Settings, has_critic: bool) -> list[Difference]:
    """The changes that are not harmless. `has_critic` says that the checkpoint holds one."""
    keeps_critic = has_critic and new.values["algorithm.adv_estimator"] in CRITIC_ESTIMATORS
    found = []
    for key, kind in CHANGE_OF.items():
        if key in LIMIT_DRAWS and new.values["algorithm.partial_rollout.enable"]:
            kind = Change.EXPERIMENT
        if kind is Change.HARMLESS or key not in old.values or _is_same(key, old, new):
            continue
        if key.startswith("worker.critic.") and not keeps_critic:
            continue
        if key.startswith("worker.teacher.") and new.values["algorithm.method"] != "distill":
            continue
        section, in_lora, _ = key.rpartition(".lora.")
        both_adapt = all(settings.values.get(f"{section}.lora.rank") for settings in (old, new))
        if in_lora and not both_adapt and not key.endswith(".rank"):
            continue
        if key == "algorithm.adv_estimator" and keeps_critic:  # one critic predicts returns, and the other logits
            kind = Change.TENSORS
        if key.endswith("override_config") and _architecture(old.values[key]) == _architecture(new.values[key]):
            kind = Change.SCORES
        before, now = old.values[key], new.values[key]
        is_shipped_reward = before == now and Path(str(now)).parent.name == "reward_functions"
        is_new_default = _CHANGED_DEFAULTS.get(key) == (before, now)
        is_from_upgrade = old.applied_columns is None and (is_new_default or is_shipped_reward)
        found.append(Difference(key, before, now, kind, is_from_upgrade))
    if old.applied_columns is None:
        for column in new.applied_columns or []:
            found.append(Difference(f"The column {column!r}", "ignored", "in the prompt", Change.SCORES, True))
    return found


def _architecture(override_config: dict[str, Any]) -> dict[str, Any]:
    """The fields that bear on what the weights compute."""
    return {name: value for name, value in flatten(override_config).items() if not _BESIDE_WEIGHTS.search(name)}


def _is_same(key: str, old: Settings, new: Settings) -> bool:
    if key in old.contents and key in new.contents:
        return old.contents[key] == new.contents[key]
    before, now = old.values[key], new.values[key]
    if key.endswith(_PATHS) and not old.contents:
        return _file_names(before) == _file_names(now)
    return sorted(before) == sorted(now) if key.endswith("target_modules") else before == now


def _file_names(value: Any) -> list[str]:
    paths = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return [Path(path).name if isinstance(path, str) else str(path) for path in paths if path]


def _look_up(nested: Any, key: str) -> list[Any]:
    """The value, in a list that is empty if there is none."""
    for name in key.split("."):
        if not isinstance(nested, dict) or name not in nested:
            return []
        nested = nested[name]
    return [nested]


def _names_files(key: str, value: Any) -> bool:
    return bool(value) and (key.endswith(FILE_KEYS) or (key.endswith(SCRIPT_KEYS) and ":" in value))


def _hash_of_files(key: str, value: str | list[str]) -> str:
    function = ""
    if isinstance(value, str) and key.endswith(SCRIPT_KEYS):
        value, function = split_spec(value)
    roots = [Path(path).expanduser() for path in (value if isinstance(value, list) else [value])]
    files = [
        file for root in roots for file in (sorted(root.rglob("*")) if root.is_dir() else [root]) if file.is_file()
    ]
    return _hash([function, *(xxhash.xxh3_128_hexdigest(file.read_bytes().replace(b"\r\n", b"\n")) for file in files)])


def _hash_of_entries(config: Config, prefix: str) -> str:
    """A hash of the own keys of the named sets or rewards under a key. Empty if they have none beside their tables."""
    own = {}
    for entry_key, entry in entries_of(config):
        for name, value in entry.items() if entry_key.startswith(prefix) else ():
            if name not in (
                "path",
                "image_dir",
                "functions",
            ):  # the rows' digests, or entries of their own, cover these
                by_value = comparable(plain(value)) if name.endswith("kwargs") else value
                own[f"{entry_key}.{name}"] = _hash_of_files(name, value) if _names_files(name, value) else by_value
    return _hash(own) if own else ""


def _hash(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
