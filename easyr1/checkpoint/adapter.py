"""LoRA adapters: folding one into its base weights, or writing it as PEFT does."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from easyr1.checkpoint.model_files import ADAPTER, write_safetensors
from easyr1.checkpoint.weight import Weight
from easyr1.messages import UserError

_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")


@dataclass(frozen=True)
class Adapter:
    factors: dict[str, tuple[Weight, Weight]]  # module: A [rank, in], B [out, rank]
    alpha: float  # the update is alpha / rank * B @ A

    @property
    def rank(self) -> int:
        return next(iter(self.factors.values()))[0].shape[0]

    @property
    def tensors(self) -> dict[str, Weight]:
        return {
            f"{module}.lora_{letter}.weight": factor
            for module, pair in self.factors.items()
            for letter, factor in zip("AB", pair, strict=True)
        }

    def folded_into(self, base: dict[str, Weight]) -> dict[str, Weight]:
        folded = dict(base)
        for module, (down, up) in self.factors.items():
            weight = base.get(f"{module}.weight")
            if weight is None or weight.shape != (up.shape[0], *down.shape[1:]):
                raise UserError(f"The adapter of {module} fits no weight of the base model, so it cannot be folded in.")
            folded[f"{module}.weight"] = _sum(weight, down, up, self.alpha / self.rank)
        return folded

    def write(self, tensors: dict[str, Weight], folder: Path, base_model: str | None) -> dict[str, Weight]:
        """Write `self.tensors`, as the caller has cast them. Returns what the weight file holds."""
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            "target_modules": sorted(self.factors),
            "lora_dropout": 0.0,
            "bias": "none",
            "inference_mode": True,
        }
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
        weights = {f"base_model.model.{name}": weight for name, weight in tensors.items()}
        write_safetensors(weights, folder / ADAPTER)
        return weights


def split_factors(weights: dict[str, Weight]) -> tuple[dict[str, Weight], dict[str, tuple[Weight, Weight]]]:
    """The plain weights, and each adapted module's A and B."""
    modules = dict.fromkeys(match[1] for name in weights if (match := _FACTOR.fullmatch(name)))
    try:
        factors = {each: (weights[f"{each}.lora_A.weight"], weights[f"{each}.lora_B.weight"]) for each in modules}
    except KeyError as error:
        raise UserError(f"The checkpoint holds half of an adapter: {error.args[0]} is missing.") from None
    if len({down.shape[0] for down, _ in factors.values()}) > 1:
        raise UserError("The checkpoint's adapters have different ranks, which is not supported.")
    return {name: weight for name, weight in weights.items() if not _FACTOR.fullmatch(name)}, factors


def peft_config(actor_folder: Path) -> dict[str, Any]:
    """What verl and EasyR1 save about an adapter beside their shards. Empty if there is nothing."""
    places = (actor_folder / "lora_train_meta.json", actor_folder / "lora_adapter" / "adapter_config.json")
    config: dict[str, Any] = {}
    for path in filter(Path.exists, places):  # newer verl writes only the first, with `r` and `lora_alpha`
        config |= {name: value for name, value in _read_peft_config(path).items() if value or name not in config}
    return config


def _read_peft_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    for feature in ("use_dora", "alpha_pattern", "fan_in_fan_out", "bias"):
        if config.get(feature) and config[feature] != "none":
            raise UserError(f"{path} sets {feature}. Only plain LoRA and rsLoRA are supported.")
    return config


def plain_alpha(config: dict[str, Any], rank: int) -> float | None:
    """The alpha that scales a plain LoRA as this PEFT config scales its own."""
    alpha = config.get("lora_alpha") or None  # verl's merger writes 0, which would erase the adapter
    return alpha * math.sqrt(rank) if alpha and config.get("use_rslora") else alpha


def _sum(weight: Weight, down: Weight, up: Weight, scale: float) -> Weight:
    def rows(start: int, stop: int) -> torch.Tensor:
        block = weight.rows(start, stop).float()
        # Flattened, a convolution's factors multiply as a linear layer's do.
        update = up.rows(start, stop).flatten(1).float() @ down.whole().flatten(1).float()
        return block + scale * update.view(block.shape)

    return Weight(weight.shape, torch.float32, rows)
