"""The start-up check of a prompt's ids and positions against the installed transformers.

A `PromptFormat` works both out from a medium's shape alone, and the learner and the transformers engine share its
result. So if a release of transformers changed a convention, no log-prob gap would show it. The model would be trained
on other prompts than it is later served with.
"""

import copy
import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from easyr1.messages import UserError
from easyr1.models.families.generic import ProcessorFormat
from easyr1.models.prompt_format import TRANSFORMERS_VERSION, PromptFormat, video_metadata
from easyr1.records import MediaKind, MediaShape, Message, Task


def require_library_agrees(prompt_format: PromptFormat, task: Task, kind: MediaKind) -> None:
    """Raise unless the installed processor and model give this row the ids and positions that the run gives it.

    The row keeps only its first medium of this kind, since some processors take no image beside a video.
    """
    if isinstance(prompt_format, ProcessorFormat):  # its ids come from the processor, and its positions from the model
        return
    if kind == "video" and not hasattr(prompt_format.processor, "video_processor"):  # easyr1 shows it frames as images
        return
    # Following vLLM is an intended difference. Its engine compares the ids of every request by itself.
    ours = copy.copy(prompt_format)
    ours.position_convention = "transformers"

    shape = next(medium.shape for medium in task.media if medium.shape.kind == kind)
    shape = replace(shape, timestamps=tuple(round(seconds, 3) for seconds in shape.timestamps))  # as `video_metadata`
    text = ours.render(_with_one_medium(task.messages, kind))
    ids, inputs = ours.encode(text, [shape]), _processed(ours, text, shape)
    difference = _first_difference("ids", ids[None], inputs["input_ids"].numpy())

    positions = ours.positions(ids, [shape])
    if not difference and len(positions) > 1:
        expected = _rope_positions(ours.model_config, inputs)
        # transformers 5.17 rounds Qwen2.5-VL's seconds per step down, often to 0. That fault is not followed.
        axes = slice(1, None) if "second_per_grid_ts" in inputs and TRANSFORMERS_VERSION < (5, 18) else slice(None)
        difference = _first_difference("positions", positions[axes], expected[axes])
    if difference:
        raise UserError(
            f"{task.location}: easyr1 and transformers {transformers.__version__} disagree on this prompt with its "
            f"{kind}: {difference}. The model would be trained on other inputs than it is served with. Install the "
            "versions that `easyr1 doctor` supports, and use the model's own processor files."
        )


def _with_one_medium(messages: list[Message], kind: MediaKind) -> list[Message]:
    """The messages without any medium but the first of this kind."""
    wanted, result = {"text", kind}, []
    for message in messages:
        parts = []
        for part in message["content"]:
            if part["type"] in wanted:
                parts.append(part)
            if part["type"] == kind:
                wanted = {"text"}
        result.append(message | {"content": parts or [{"type": "text", "text": ""}]})
    return result


def _processed(prompt_format: PromptFormat, text: str, shape: MediaShape) -> dict[str, Tensor]:
    """The processor's inputs for the model. The medium is blank, since only its shape decides the tokens."""
    frames = np.zeros((shape.frames, shape.size.height, shape.size.width, 3), np.uint8)
    options = prompt_format.processor_options(shape) | {"add_special_tokens": False, "return_tensors": "pt"}
    if shape.kind == "image":
        options["images"] = [[Image.fromarray(frames[0])]]
    else:
        options |= {"videos": [[frames]], "video_metadata": [[video_metadata(shape)]], "do_sample_frames": False}
    return dict(prompt_format.processor(text=[text], **options))


def _rope_positions(model_config: Any, inputs: dict[str, Tensor]) -> np.ndarray:
    """M-RoPE positions [3, tokens] by the model's own code, which needs no weights for them."""
    with torch.device("meta"):
        get_rope_index = transformers.AutoModel.from_config(copy.deepcopy(model_config)).get_rope_index
    parameters = inspect.signature(get_rope_index).parameters
    positions, _ = get_rope_index(**{name: value for name, value in inputs.items() if name in parameters})
    return positions[:, 0].numpy()


def _first_difference(what: str, ours: np.ndarray, theirs: np.ndarray) -> str | None:
    """Where two arrays [axes, tokens] first differ, as a clause for a message, or None if they are equal."""
    if ours.shape != theirs.shape:
        return f"it has {ours.shape[1]} tokens in easyr1 and {theirs.shape[1]} in transformers"
    if not len(differing := np.flatnonzero((ours != theirs).any(axis=0))):
        return None
    token = differing[0]
    return f"the {what} of token {token} are {ours[:, token].tolist()} and {theirs[:, token].tolist()}"
