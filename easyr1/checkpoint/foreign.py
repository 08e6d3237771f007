"""Continue from the weights of a verl or EasyR1 checkpoint."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from easyr1.checkpoint.adapter import peft_config, plain_alpha
from easyr1.checkpoint.names import Names
from easyr1.checkpoint.tensors import local_part
from easyr1.checkpoint.trained import Trained, completed, diverged, pretrained_weights, read_trained, require_match
from easyr1.checkpoint.weight import Weight
from easyr1.config.schema import ModelConfig
from easyr1.messages import UserError, warn_once
from easyr1.models.source import empty_model, local_folder


def load_foreign(state: Mapping[str, torch.Tensor], actor_folder: Path, model: ModelConfig) -> None:
    """Fill the `model.*` tensors in place. Each rank reads only its own rows, block by block, with no collective."""
    targets = {name.removeprefix("model."): tensor for name, tensor in state.items() if name.startswith("model.")}
    names = Names(empty_model(model, torch.float32))
    trained = read_trained(actor_folder, None, names, model.lora.alpha)
    if bool(trained.adapter) != bool(model.lora.rank):
        theirs, ours = ("a LoRA adapter", "all weights") if trained.adapter else ("full weights", "an adapter")
        mend = f"Set worker.actor.model.lora.rank={trained.adapter.rank if trained.adapter else 0}"
        raise UserError(
            f"{actor_folder} holds {theirs}, and this run trains {ours}. {mend}, "
            "or export it with `easyr1 merge` and give the result as worker.actor.model.model_path."
        )
    weights = _adapter_weights(trained, model) if trained.adapter else _full_weights(trained)
    if trained.adapter:  # the buffers, if the run keeps any, are the base model's
        targets = {name: tensor for name, tensor in targets.items() if name not in names.tensors}
    settings = "worker.actor.model.lora.target_modules and exclude_modules" if trained.adapter else "worker.actor.model"
    require_match(weights, targets, f"{actor_folder} does not fit this run's model. Check {settings}.")
    for name, tensor in targets.items():
        _fill(tensor, weights[name])


def _full_weights(trained: Trained) -> dict[str, Weight]:
    weights = trained.weights()
    if apart := diverged(weights, trained.names):
        raise UserError(
            f"This run ties {apart[0]} to the embeddings, and in {trained.folder} they differ. "
            "Export it with `easyr1 merge` and give the result as worker.actor.model.model_path."
        )
    return {name: weight for name, weight in weights.items() if name not in trained.names.tied}


def _adapter_weights(trained: Trained, model: ModelConfig) -> dict[str, Weight]:
    adapter, names = trained.adapter, trained.names
    assert adapter is not None
    if (adapter.rank, adapter.alpha) != (model.lora.rank, model.lora.alpha):
        raise UserError(
            f"The adapter in {trained.folder} has other settings than this run's. "
            f"Set worker.actor.model.lora.rank={adapter.rank} and worker.actor.model.lora.alpha={adapter.alpha}."
        )
    if not plain_alpha(peft_config(trained.folder), adapter.rank):
        warn_once(
            f"{trained.folder} does not record its adapter's alpha, so worker.actor.model.lora.alpha={adapter.alpha:g} "
            "is taken. If it was trained with another, the adapter now has the wrong strength."
        )
    if not trained.stored:
        warn_once(
            f"{trained.folder} holds only an adapter, so it cannot be checked that it belongs to {model.model_path}."
        )
        return adapter.tensors
    # Their shards hold the frozen base too. One row of each weight tells another model from ours.
    theirs = completed(names.to_memory(trained.stored), names, trained.folder)
    ours = pretrained_weights(local_folder(model.model_path), names)
    for module in adapter.factors:
        rows = [weights[f"{module}.weight"].rows(0, 1).float() for weights in (theirs, ours)]
        if not torch.allclose(rows[0], rows[1], rtol=2**-7, atol=1e-7):  # either may have been rounded to 16 bits
            raise UserError(
                f"The adapter in {trained.folder} was trained on another base model than {model.model_path} "
                f"({module} differs). Set worker.actor.model.model_path to that one."
            )
    return adapter.tensors


def _fill(tensor: torch.Tensor, weight: Weight) -> None:
    local = local_part(tensor)
    if not weight.shape:
        local.copy_(weight.whole())
    elif local.numel():
        top, *corner = tensor.__create_chunk_list__()[0].offsets if isinstance(tensor, DTensor) else [0] * local.ndim
        columns = [slice(at, at + size) for at, size in zip(corner, local.shape[1:], strict=True)]
        for start, stop in weight.spans(top, top + len(local)):
            local[start - top : stop - top].copy_(weight.rows(start, stop)[(slice(None), *columns)])
