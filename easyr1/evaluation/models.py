"""What a `--model` may be: a folder, a Hub id, a LoRA adapter, a checkpoint or a run."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from easyr1.checkpoint.adapter import read_supported_config
from easyr1.checkpoint.description import DESCRIPTION, Description, model_fingerprint, read_description
from easyr1.checkpoint.export import export, find_actor
from easyr1.checkpoint.manifest import MANIFEST, read_manifest
from easyr1.checkpoint.model_files import ADAPTER_FILE
from easyr1.checkpoint.run_folder import STEP_FOLDER, TRACKER, RunFolder, step_folders
from easyr1.checkpoint.trained import find_base_model, read_peft_adapter
from easyr1.config.fields import Overrides, overridden
from easyr1.config.schema import Config, LoraConfig
from easyr1.messages import UserError
from easyr1.models.source import local_folder
from easyr1.tracking.report.page import logged_stages

_MODEL = "worker.actor.model."


@dataclass(frozen=True)
class StoredModel:
    name: str  # as the user gave it
    path: str  # what that stands for: a Hub id, or the folder of a model, an adapter or a checkpoint
    kind: str  # "model", "adapter" or "checkpoint"
    step: int  # of a checkpoint, and otherwise 0. The reward is told it.
    fingerprint: str

    def processor_overrides(self, config: Config) -> Overrides:
        """The keys under which the actor has this model's config and processor, though perhaps not its weights."""
        own_path = path = config.worker.actor.model.model_path
        if self.kind == "checkpoint":
            actor = find_actor(self.path)
            folders = [folder for folder in (actor / "huggingface", actor) if (folder / "config.json").exists()]
            path = str(folders[0]) if folders else own_path
        elif self.kind == "adapter":
            settings = read_supported_config(Path(self.path) / "adapter_config.json")
            path = settings.get("base_model_name_or_path") or own_path
            if revision := settings.get("revision"):
                path = str(local_folder(path, revision=revision))
        else:
            path = self.path
        if path == own_path:
            return {}
        # The last two describe the config's own model.
        return {f"{_MODEL}model_path": path, f"{_MODEL}tokenizer_path": None, f"{_MODEL}override_config": {}}

    def loadable(self, config: Config, scratch: Path) -> tuple[Config, Path | None]:
        """The config with this model as its actor, and the folder of its adapter. A checkpoint is exported for that."""
        configs_model = config.worker.actor.model.model_path
        config = overridden(config, self.processor_overrides(config))
        model, adapter_folder = config.worker.actor.model, Path(self.path) if self.kind == "adapter" else None
        if self.kind == "checkpoint":
            actor, trusted = find_actor(self.path), model.trust_remote_code
            description = read_description(actor) if (actor / DESCRIPTION).exists() else None
            if description and description.lora:  # merged into half precision, a small update would be rounded away
                base = str(_adapters_base(description, configs_model))
                adapter_folder = export(actor, scratch, lora="adapter", trust_remote_code=trusted)
                model.tokenizer_path, model.model_path = model.model_path, base
                model.override_config = description.override_config
            else:
                dtype = config.worker.rollout.dtype
                model.model_path = str(export(actor, scratch, dtype=dtype, trust_remote_code=trusted))
        adapter = read_peft_adapter(adapter_folder) if adapter_folder else None
        model.lora = LoraConfig(adapter.rank, adapter.alpha) if adapter else LoraConfig()
        return config, adapter_folder


def _adapters_base(description: Description, configs_model: str) -> Path:
    """The model that a LoRA run started from: where it was, or else the config's folder."""
    try:
        return find_base_model(description, None)
    except UserError as error:
        with suppress(UserError):
            if Path(configs_model).is_dir():
                return find_base_model(description, configs_model)
        raise UserError(str(error).replace("Pass --base_model with", f"Set {_MODEL}model_path to")) from None


def find_model(name: str) -> StoredModel:
    """Raises a `UserError` for a name that stands for no model. A Hub model is downloaded."""
    path = Path(name).expanduser()
    if not path.is_dir() and (path.is_absolute() or name.count("/") != 1 or name.startswith((".", "~"))):
        raise UserError(f"--model {name}: there is no such folder, and it is no Hub id such as org/name.")
    try:
        folder = local_folder(str(path))
    except UserError as error:
        raise UserError(str(error).replace("worker.actor.model.model_path", "--model")) from None
    if (folder / ADAPTER_FILE).exists():
        read_peft_adapter(folder)
        content = (folder / ADAPTER_FILE).read_bytes() + (folder / "adapter_config.json").read_bytes()
        return StoredModel(name, str(folder), "adapter", 0, xxhash.xxh3_128_hexdigest(content))
    if (folder / "config.json").exists() and folder.name != "actor":
        return StoredModel(name, str(folder) if path.is_dir() else name, "model", 0, model_fingerprint(folder))
    checkpoint = find_actor(_best_checkpoint(folder) or _named_checkpoint(name, folder)).parent
    if (checkpoint / MANIFEST).exists():
        manifest = read_manifest(checkpoint)
        step, identity = manifest["step"], manifest["files"]
    else:  # another trainer's
        step = int(match[1]) if (match := STEP_FOLDER.fullmatch(checkpoint.name)) else 0
        identity = {str(file): file.stat().st_mtime_ns for file in checkpoint.glob("actor/*.pt")}
    fingerprint = xxhash.xxh3_128_hexdigest(json.dumps(identity, sort_keys=True).encode())
    return StoredModel(name, str(checkpoint), "checkpoint", step, fingerprint)


def _named_checkpoint(name: str, folder: Path) -> Path:
    if folder.name != "actor" and not (folder / "actor").is_dir():
        raise UserError(f"--model {name}: it holds no model, adapter or checkpoint, and is no run that has saved one.")
    return folder


def _best_checkpoint(folder: Path) -> Path | None:
    """A run's best checkpoint, or its newest if none was validated. For a run with stages, that of the last."""
    runs = [run for run in logged_stages(folder) or [folder] if step_folders(run)]
    if not runs:
        return None
    run, steps = runs[-1], step_folders(runs[-1])
    best = RunFolder(run).newest_state().get("best")
    if best is None and (run / TRACKER).exists():  # another trainer's
        best = {"step": json.loads((run / TRACKER).read_bytes()).get("best_global_step")}
    return steps.get(best["step"] if best else -1) or steps[max(steps)]
