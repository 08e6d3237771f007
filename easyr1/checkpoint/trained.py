"""The model in an `actor/` folder of ours, verl's or EasyR1's, under transformers' in-memory names."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from easyr1.checkpoint.adapter import Adapter, peft_config, plain_alpha, split_factors
from easyr1.checkpoint.description import Description, model_fingerprint
from easyr1.checkpoint.model_files import read_model
from easyr1.checkpoint.names import Names
from easyr1.checkpoint.shards import read_own, read_shards
from easyr1.checkpoint.weight import Weight, equal
from easyr1.messages import UserError, listing
from easyr1.models.source import local_folder, model_class

# Older releases of transformers stored these. Today's compute them.
_COMPUTED = ("rotary_emb.inv_freq", "rotary_pos_emb.inv_freq", ".position_ids")


@dataclass(frozen=True)
class Trained:
    folder: Path
    names: Names
    stored: dict[str, Weight]  # without the adapter, under the checkpoint's own names
    adapter: Adapter | None
    description: Description | None  # None if verl or EasyR1 wrote it

    @property
    def base_model(self) -> str | None:
        """The folder or Hub id that the run named, if the checkpoint says."""
        if self.description:
            return self.description.model_path
        return peft_config(self.folder).get("base_model_name_or_path")

    def weights(self, base_model: str | None = None) -> dict[str, Weight]:
        """Every tensor of the model, a tied one under each of its names, with any adapter folded in."""
        if self.description is None and self.adapter and not self.stored:  # verl's `save_lora_only`
            if not (base_model := base_model or self.base_model):
                raise UserError(
                    f"{self.folder} holds only an adapter. Pass --base_model with the model that it adapts."
                )
            weights = pretrained_weights(local_folder(base_model), self.names)
        elif self.description is None:
            weights = completed(self.names.to_memory(self.stored), self.names, self.folder)
        elif self.adapter is None:
            weights = completed(self.stored, self.names, self.folder)
        else:
            weights = pretrained_weights(_find_base(self.description, base_model), self.names)
            weights |= self.stored  # buffers
        return self.adapter.folded_into(weights) if self.adapter else weights


def read_trained(
    actor_folder: Path, description: Description | None, names: Names, lora_alpha: float | None
) -> Trained:
    """`lora_alpha` stands in where the checkpoint does not record it."""
    stored, factors = split_factors(read_own(actor_folder) if description else read_shards(actor_folder))
    if not factors:
        return Trained(actor_folder, names, stored, None, description)
    if strays := [name for name in stored if ".lora_" in name or ".modules_to_save." in name]:
        raise UserError(f"{actor_folder} holds {strays[0]}. Only LoRA on linear and convolution layers is supported.")
    if description is None:
        factors = {names.in_memory(f"{name}.weight").removesuffix(".weight"): pair for name, pair in factors.items()}
        alpha = plain_alpha(peft_config(actor_folder), rank=next(iter(factors.values()))[0].shape[0]) or lora_alpha
    else:
        alpha = description.lora["alpha"] if description.lora else lora_alpha
    if not alpha:
        raise UserError(
            f"{actor_folder} holds a LoRA adapter, but neither lora_train_meta.json nor "
            "lora_adapter/adapter_config.json gives its alpha. Pass the value it was trained with as --lora_alpha."
        )
    return Trained(actor_folder, names, stored, Adapter(factors, alpha), description)


def read_names(config_text: str, folder: Path, trust_remote_code: bool) -> Names:
    """For the model of this `config.json`, whose own code, if it has any, is in `folder`."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(config_text, encoding="utf-8")
        for path in folder.glob("*.py"):
            shutil.copyfile(path, Path(scratch, path.name))
        try:
            config = transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=trust_remote_code)
            with torch.device("meta"):
                return Names(model_class(config).from_config(config, trust_remote_code=trust_remote_code))
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise UserError(
                    f"{folder} holds the model's own code. If you trust it, pass --trust-remote-code."
                ) from None
            reason = str(error).splitlines()[0].replace(scratch, str(folder))
            raise UserError(f"transformers cannot build the model in {folder}: {reason}") from None


def pretrained_weights(folder: Path, names: Names) -> dict[str, Weight]:
    """A model folder's weights, as `from_pretrained` would take them."""
    weights = names.to_memory(read_model(folder))
    return completed({name: weight for name, weight in weights.items() if name in names.tensors}, names, folder)


def completed(weights: dict[str, Weight], names: Names, source: Path) -> dict[str, Weight]:
    """Give a tied weight all of its names, and require exactly the model's tensors."""
    weights = {
        name: weight for name, weight in weights.items() if name in names.tensors or not name.endswith(_COMPUTED)
    }
    for second, first in names.tied.items():
        if either := weights.get(first) or weights.get(second):
            weights = {first: either, second: either} | weights
    require_match(weights, names.tensors, f"The weights in {source} do not fit the model's config.")
    return {name: weights[name] for name in names.tensors}


def diverged(weights: dict[str, Weight], names: Names) -> list[str]:
    """Weights that the config ties, but that differ: trained apart, or one of them adapted."""
    pairs = {second: (weights[first], weights[second]) for second, first in names.tied.items()}
    return [name for name, (first, second) in pairs.items() if first is not second and not equal(first, second)]


def require_match(found: dict[str, Weight], expected: dict[str, Any], heading: str) -> None:
    faults = [f"{name} is missing" for name in expected if name not in found]
    faults += [f"{name} has no place in it" for name in found if name not in expected]
    faults += [
        f"{name} is {list(weight.shape)} instead of {list(expected[name].shape)}"
        for name, weight in found.items()
        if name in expected and weight.shape != tuple(expected[name].shape)
    ]
    if faults:
        raise UserError(listing(heading, first_few(faults)))


def first_few(faults: list[str]) -> list[str]:
    return faults if len(faults) <= 6 else [*faults[:5], f"and {len(faults) - 5} more"]


def _find_base(description: Description, base_model: str | None) -> Path:
    recorded = description.base_folder if Path(description.base_folder).is_dir() else description.model_path
    mend = "Pass --base_model with the model that the adapter was trained on."
    try:
        folder = local_folder(base_model or recorded)
    except UserError:
        raise UserError(f"The adapter's base model, {base_model or recorded}, cannot be found. {mend}") from None
    if not (folder / "config.json").exists() or model_fingerprint(folder) != description.fingerprint:
        raise UserError(f"The model in {folder} is not the one that the run started from. {mend}")
    return folder
