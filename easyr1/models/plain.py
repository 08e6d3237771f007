"""Inputs for the padded path: transformers' own forward on padded rows, which works for every model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from easyr1.messages import PromptError
from easyr1.models.prompt_format import PromptFormat
from easyr1.records import Prompt


def padded_rows(
    prompt_format: PromptFormat, prompt: Prompt, responses: list[np.ndarray], device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    """The model's keyword arguments for one right-padded row per response: [rows, prompt + longest response].

    Each row has its own copy of the prompt and the media.
    """
    rows, longest = len(responses), max(map(len, responses))
    lengths = torch.tensor([len(prompt.ids) + len(response) for response in responses])
    prompt_ids = prompt_format.model_ids(prompt.ids)
    pad_id = prompt.ids[-1]  # any id that is no placeholder
    ids = [
        np.pad(np.r_[prompt_ids, response], (0, longest - len(response)), constant_values=pad_id)
        for response in responses
    ]
    inputs: dict[str, Tensor] = {"input_ids": torch.tensor(np.stack(ids))}
    inputs["attention_mask"] = (torch.arange(len(prompt.ids) + longest) < lengths[:, None]).long()
    if len(prompt.positions) > 1:  # M-RoPE: [axes, rows, tokens]
        positions = np.concatenate([prompt.positions, prompt.continued_positions(longest)], axis=1)
        inputs["position_ids"] = torch.tensor(positions)[:, None].repeat(1, rows, 1)
    for name, value in prompt_format.model_inputs(prompt).items():
        if value.shape == (1, len(prompt.ids)):  # one entry per token, such as token types
            value = pad(value, (0, longest))
        inputs[name] = torch.cat([value.to(dtype) if value.is_floating_point() else value] * rows)
    return {name: value.to(device) for name, value in inputs.items()}


def run_model(model: Any, prompt: Prompt, inputs: dict[str, Any]) -> Any:
    """Call the model on `padded_rows`. Some forwards refuse media that their own processor takes."""
    try:
        return model(**inputs)
    except (ValueError, TypeError, KeyError, IndexError) as error:
        if not prompt.media:
            raise
        kinds = " and ".join(sorted({f"{medium.shape.kind}s" for medium in prompt.media}))
        raise PromptError(
            f"transformers' forward for {model.config.model_type} cannot take its {kinds}: {error}",
            digests=frozenset(medium.digest for medium in prompt.media),
        ) from error
