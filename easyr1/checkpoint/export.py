"""Turn a checkpoint of ours, verl's or EasyR1's into a folder that transformers and vLLM load."""

import json
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import safe_open

from easyr1.checkpoint.description import DESCRIPTION, Description, companions, copy_file, read_description
from easyr1.checkpoint.manifest import MANIFEST
from easyr1.checkpoint.model_files import ADAPTER, read_model, read_safetensors, write_model
from easyr1.checkpoint.names import Layout
from easyr1.checkpoint.placing import placed
from easyr1.checkpoint.precision import cast_weights, finite, main_dtype
from easyr1.checkpoint.run_folder import open_checkpoint, step_folders
from easyr1.checkpoint.shards import holds_shards
from easyr1.checkpoint.tensors import METADATA
from easyr1.checkpoint.trained import Trained, diverged, first_few, pretrained_weights, read_names, read_trained
from easyr1.checkpoint.weight import Weight, equal
from easyr1.messages import UserError, listing, log
from easyr1.models.source import DTYPES, local_folder


def export(
    actor_folder: str | Path,
    target: str | Path | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    lora: Literal["merge", "adapter"] = "merge",
    base_model: str | None = None,
    lora_alpha: float | None = None,
    trust_remote_code: bool = False,
    verify: bool = True,
) -> Path:
    """Write the model to `target`, by default `actor/huggingface/` (`actor/adapter/` for an adapter), and return it.

    `verify=False` skips the checkpoint's checksums, for one that this process has just written.
    """
    dtype = DTYPES[dtype] if isinstance(dtype, str) else dtype
    trained, companion_folder = _open(actor_folder, base_model, lora_alpha, trust_remote_code, verify)
    default = trained.folder / ("adapter" if lora == "adapter" else "huggingface")
    target = default if target is None else Path(target).expanduser().absolute()
    own = target.resolve() == default.resolve()
    if not own and target.resolve() in (trained.folder.resolve(), (trained.folder / "huggingface").resolve()):
        raise UserError(f"{target} belongs to the checkpoint. Choose another --target_dir.")
    if trained.description and target.resolve() == Path(trained.description.base_folder).resolve():
        raise UserError(f"{target} holds the base model. Choose another --target_dir.")
    if lora == "adapter":
        _export_adapter(trained, companion_folder, target, own, dtype, base_model)
        return target

    if not trained.stored and not trained.description:  # the adapter alone, so the layout is the base model's
        base_model = base_model or trained.base_model
    weights, names = trained.weights(base_model), trained.names
    layout, config_changes = _layout(trained, base_model, dtype)
    if apart := diverged(weights, names):
        log.warning(f"{apart[0]} no longer equals the weight it was tied to, so the export does not tie them.")
        config_changes["tie_word_embeddings"] = False
    config = _changed(_config_text(trained.description, companion_folder), config_changes)
    weights = cast_weights(
        {name: w for name, w in weights.items() if apart or name not in names.tied}, names, layout, dtype
    )
    with placed(target, sum(weight.nbytes for weight in weights.values()), own=own) as folder:
        for name in companions(companion_folder):
            copy_file(companion_folder / name, folder / name)
        (folder / "config.json").write_text(config, encoding="utf-8")
        write_model(names.to_disk(weights, layout), folder)
        _check(folder, weights, pretrained_weights(folder, read_names(config, folder, trust_remote_code)))
    return target


def differences(
    actor_folder: str | Path,
    model_folder: str | Path,
    *,
    base_model: str | None = None,
    lora_alpha: float | None = None,
    trust_remote_code: bool = False,
) -> list[str]:
    """The checkpoint's tensors that are not the model folder's, within 1e-6 once rounded to its dtype."""
    trained, _ = _open(actor_folder, base_model, lora_alpha, trust_remote_code, verify=True)
    theirs = pretrained_weights(Path(model_folder), trained.names)
    ours = trained.weights(base_model)
    return [name for name, weight in ours.items() if not equal(weight.to(theirs[name].dtype), theirs[name], 1e-6)]


def find_actor(path: str | Path) -> Path:
    """The `actor/` folder, given itself or its `global_step_N`."""
    path = Path(path).expanduser().absolute()
    if not path.is_dir():
        raise UserError(f"There is no checkpoint at {path}: no such folder.")
    for folder in (path, path / "actor"):
        if holds_shards(folder) or (folder / METADATA).exists() or (folder / DESCRIPTION).exists():
            return folder
    example = next(reversed(step_folders(path).values()), Path("global_step_N")) / "actor"
    raise UserError(f"{path} holds no FSDP checkpoint of easyr1, verl or EasyR1. Name a folder such as {example}.")


def _open(
    path: str | Path, base_model: str | None, lora_alpha: float | None, trust_remote_code: bool, verify: bool
) -> tuple[Trained, Path]:
    """The checkpoint, and the folder with its config and tokenizer."""
    actor = find_actor(path)
    if verify and (actor.parent / MANIFEST).exists():
        open_checkpoint(actor.parent)
    # Old verl keeps them beside the shards.
    folder = next((each for each in (actor / "huggingface", actor) if (each / "config.json").exists()), None)
    if folder is None and base_model is None:
        raise UserError(f"{actor} has no config.json. Pass --base_model with the model that the run started from.")
    folder = folder or local_folder(base_model)
    description = None if holds_shards(actor) else read_description(actor)
    names = read_names(_config_text(description, folder), folder, trust_remote_code)
    trained = read_trained(actor, description, names, lora_alpha)
    if base_model and description and not trained.adapter:
        log.warning(f"{actor} holds all of its weights and describes itself, so --base_model is not used.")
    if lora_alpha is not None and (trained.adapter is None or trained.adapter.alpha != lora_alpha):
        fact = f"records alpha {trained.adapter.alpha:g}" if trained.adapter else "holds no adapter"
        raise UserError(f"{actor} {fact}. Leave --lora_alpha out.")
    return trained, folder


def _layout(trained: Trained, base_model: str | None, dtype: torch.dtype | None) -> tuple[Layout, dict[str, Any]]:
    """The base model's names, shapes and dtypes on disk, and what the config must then say."""
    if trained.description:
        return trained.description.layout, {"dtype": dtype} if dtype else {}
    if base_model:
        layout = {name: (w.dtype, w.shape) for name, w in read_model(local_folder(base_model)).items()}
        return layout, {"dtype": dtype or main_dtype(layout)}
    # Their config.json gives the dtype of training, not the base model's. Their own mergers write bf16.
    if dtype is None:
        log.info("The checkpoint does not record its base model's dtype. Writing bf16; --dtype chooses another.")
    return trained.names.default_layout(trained.stored, dtype or torch.bfloat16), {"dtype": dtype or torch.bfloat16}


def _config_text(description: Description | None, folder: Path) -> str:
    return description.config if description else (folder / "config.json").read_text(encoding="utf-8")


def _changed(config: str, changes: dict[str, Any]) -> str:
    if not changes:
        return config
    values = {key: str(value).removeprefix("torch.") if key == "dtype" else value for key, value in changes.items()}
    spellings = values | ({"torch_dtype": values["dtype"]} if "dtype" in values else {})

    def changed(section: dict[str, Any]) -> dict[str, Any]:
        return {key: spellings.get(key, value) for key, value in section.items()}

    # The hook sees every nested section: the text model's and the tower's configs repeat these fields.
    return json.dumps(json.loads(config, object_hook=changed) | values, indent=2) + "\n"


def _export_adapter(
    trained: Trained, companion_folder: Path, target: Path, own: bool, dtype: torch.dtype | None, base_model: str | None
) -> None:
    adapter, description = trained.adapter, trained.description
    if adapter is None:
        raise UserError(f"{trained.folder} holds full weights, not a LoRA adapter. Leave --lora adapter out.")
    if description and description.override_config:
        log.warning(
            f"An adapter cannot carry the run's override_config. Load its base with {description.override_config}."
        )
    weights = {name: finite(name, weight.to(dtype or weight.dtype)) for name, weight in adapter.tensors.items()}
    with placed(target, sum(weight.nbytes for weight in weights.values()), own=own) as folder:
        for name in companions(companion_folder):
            if name != "config.json":  # with one, transformers looks for the base weights here
                copy_file(companion_folder / name, folder / name)
        written = adapter.write(weights, folder, base_model or trained.base_model)
        _check(folder, written, read_safetensors(folder / ADAPTER))


def _check(folder: Path, meant: dict[str, Weight], read_back: dict[str, Weight]) -> None:
    """The libraries can open the files, and they hold what the checkpoint does."""
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt"):
            pass
    faults = [f"{name} differs from the checkpoint's" for name in meant if not equal(meant[name], read_back[name])]
    for path in folder.glob("*.json"):
        try:
            json.loads(path.read_bytes())
        except ValueError:
            faults.append(f"the checkpoint's {path.name} is not valid JSON")
    if faults:
        raise UserError(listing("The export failed its check, and was not put in place.", first_few(faults)))
