"""Prompts in the form that vLLM takes: token ids with unexpanded placeholders, and the media beside them.

vLLM runs the model's processor and expands the placeholders by itself.
"""

from typing import Any

from PIL import Image

from easyr1.engines.protocol import Request
from easyr1.messages import PromptError
from easyr1.models.families.internvl import InternVlFormat
from easyr1.models.families.smolvlm import SmolFormat
from easyr1.models.prompt_format import PromptFormat, video_metadata
from easyr1.records import Medium, Prompt


def vllm_prompt(prompt_format: PromptFormat, prompt: Prompt) -> dict[str, Any]:
    """The prompt as a vLLM `TokensPrompt`."""
    fields = {"prompt_token_ids": prompt_format.unexpanded_ids(prompt)}
    if not prompt.media:
        return fields
    # One set of options serves all of a prompt's media. If there is an image, they are its.
    shapes = [medium.shape for medium in prompt.media]
    options = prompt_format.processor_options(next((shape for shape in shapes if shape.kind == "image"), shapes[0]))
    # vLLM takes no video for SmolVLM. For InternVL it would give a video's tokens another id than transformers does.
    as_images = isinstance(prompt_format, SmolFormat | InternVlFormat)
    return fields | (_frames_as_images if as_images else _whole_media)(prompt.media, options)


def _whole_media(media: tuple[Medium, ...], options: dict[str, Any]) -> dict[str, Any]:
    """The fields for media as they are. Their digests are the keys of vLLM's caches."""
    digests: dict[str, list[str]] = {}
    for medium in media:
        digests.setdefault(medium.shape.kind, []).append(medium.digest)
    return {"multi_modal_data": _pixels_by_kind(media), "multi_modal_uuids": digests, "mm_processor_kwargs": options}


def _frames_as_images(media: tuple[Medium, ...], options: dict[str, Any]) -> dict[str, Any]:
    """The fields for a format that writes a video out as one image per frame."""
    images, digests = [], []
    for medium in media:
        for index, frame in enumerate(medium.pixels.get()):
            images.append(Image.fromarray(frame))
            digests.append(f"{medium.digest}-{index}")
    return {
        "multi_modal_data": {"image": images},
        "multi_modal_uuids": {"image": digests},
        "mm_processor_kwargs": options,
    }


def _pixels_by_kind(media: tuple[Medium, ...]) -> dict[str, list[Any]]:
    """Each image as a PIL image, and each video as its uint8 [frames, height, width, 3] and its metadata."""
    pixels: dict[str, list[Any]] = {}
    for medium in media:
        frames = medium.pixels.get()
        if medium.shape.kind == "image":
            pixels.setdefault("image", []).append(Image.fromarray(frames[0]))
        else:
            metadata = {**video_metadata(medium.shape), "do_sample_frames": False}
            pixels.setdefault("video", []).append((frames, metadata))
    return pixels


def require_same_ids(engine_ids: list[int], request: Request) -> None:
    """Raise unless vLLM expanded the prompt to the ids that the learner will train on."""
    learner_ids = request.prompt.ids.tolist()
    if list(engine_ids) == learner_ids:
        return
    shorter = min(len(engine_ids), len(learner_ids))
    first = next((index for index in range(shorter) if engine_ids[index] != learner_ids[index]), shorter)
    raise PromptError(
        f"vLLM expands the prompt to {len(engine_ids)} tokens and the learner to {len(learner_ids)}, and they differ "
        f"from token {first} on. Use the vLLM and transformers versions that easyr1 pins, or set "
        "worker.rollout.name=transformers",
        request.id,
    )
