"""Qwen2-VL and Qwen2.5-VL: native resolution, and rotary positions in time, height and width."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import vision_utils
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from easyr1.models.alignment import align_products, embed_patches
from easyr1.models.attention import TOWER_ATTENTION
from easyr1.models.device_ops import to_device
from easyr1.models.packed_model import PackedModel, Span
from easyr1.models.prompt_format import (
    TRANSFORMERS_VERSION,
    PromptFormat,
    Serving,
    UnusablePrompt,
    channels_first,
    video_metadata,
)
from easyr1.models.varlen import Varlen
from easyr1.records import MediaKind, MediaShape, Prompt, Size

Grid = tuple[int, int, int]  # time, height, width


class QwenFormat(PromptFormat):
    """The format of Qwen2-VL and Qwen2.5-VL: a medium becomes one placeholder token per cell of its grid."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        vision = self.model_config.vision_config
        self.frame_multiple = vision.temporal_patch_size
        self.merge = vision.spatial_merge_size
        self.token_side = vision.patch_size * self.merge  # pixels

    @property
    def placeholders(self) -> Mapping[MediaKind, str]:
        return {"image": self.processor.image_token, "video": self.processor.video_token}

    def fit(self, kind: MediaKind, size: Size, row_has_video: bool) -> Size:
        limits = self.processor.image_processor.size
        min_pixels, max_pixels = (limits["shortest_edge"], limits["longest_edge"]) if kind == "image" else (1, 2**40)
        try:
            height, width = self.resized(size.height, size.width, min_pixels, max_pixels)
        except ValueError as error:
            raise UnusablePrompt(
                f"a {size.width}x{size.height} {kind} is too narrow for this model: {error}"
            ) from error
        return Size(width, height)

    def resized(self, height: int, width: int, min_pixels: int, max_pixels: int) -> tuple[int, int]:
        """The height and width that the model's processor resizes to."""
        return smart_resize(height, width, self.token_side, min_pixels, max_pixels)

    def serving(self, min_pixels: int | None, max_pixels: int | None) -> Serving:
        base = self.processor.image_processor.size
        least, most = base["shortest_edge"], base["longest_edge"]
        highest = min(most, max_pixels or most)
        lowest = min(max(least, min_pixels or least), highest)
        size = {"shortest_edge": lowest, "longest_edge": highest}
        return Serving(
            {"size": size, "min_pixels": lowest, "max_pixels": highest},  # older configs spell the limits this way
            f"smart_resize(*size[::-1], {self.token_side}, {least}, {most})[::-1]",
            f"from {smart_resize.__module__} import smart_resize",
            {"do_resize": False},
        )

    def processor_options(self, shape: MediaShape) -> dict[str, Any]:
        return {"do_resize": False, "do_sample_frames": False}

    def grid(self, shape: MediaShape) -> Grid:
        """A medium's size in tokens. One step in time covers `frame_multiple` frames."""
        steps = -(-shape.frames // self.frame_multiple)
        return steps, shape.size.height // self.token_side, shape.size.width // self.token_side

    def expansion(self, shape: MediaShape) -> str:
        return self.placeholders[shape.kind] * int(np.prod(self.grid(shape)))

    def media_tokens(self, shape: MediaShape) -> int:
        return int(np.prod(self.grid(shape)))

    def seconds_per_step(self, shape: MediaShape) -> float:
        return self.frame_multiple / video_metadata(shape).sampled_fps

    def position_blocks(self, shape: MediaShape) -> Iterator[np.ndarray]:
        """Positions [3, tokens], from zero, of each unbroken run of the medium's tokens."""
        block = np.indices(self.grid(shape)).reshape(3, -1)
        tokens_per_second = getattr(self.model_config.vision_config, "tokens_per_second", None)
        if shape.kind == "video" and tokens_per_second:  # Qwen2.5-VL counts real time
            # Truncation makes the last bit matter: one convention multiplies in fp64, and the other in fp32.
            float_type = np.float64 if self.position_convention == "paper" else np.float32
            interval = float_type(np.float32(self.seconds_per_step(shape))) * float_type(tokens_per_second)
            block[0] = block[0].astype(float_type) * interval
        yield block

    def positions(self, ids: np.ndarray, shapes: Sequence[MediaShape]) -> np.ndarray:
        """M-RoPE positions [3, tokens], from "Qwen2-VL" (Wang et al., 2024, arXiv:2409.12191).

        Text counts up on all three axes. A medium's tokens take their place in its grid, offset by where it starts.
        For two text tokens, an image of 2 x 2 tokens, and one more text token:

            time      0 1 | 2 2 2 2 | 4
            height    0 1 | 2 2 3 3 | 4
            width     0 1 | 2 3 2 3 | 4
        """
        media_rows = np.flatnonzero(np.isin(ids, self.feature_ids))
        # After a video, the paper goes on from the largest position on any axis. Before 5.27, transformers looks at
        # height and width alone. The learner must agree with the engine that sampled.
        counts_time = self.position_convention == "paper" or TRANSFORMERS_VERSION >= (5, 27)
        parts = []
        tokens_done = media_tokens_done = position = 0
        for shape in shapes:
            for block in self.position_blocks(shape):
                text_tokens = int(media_rows[media_tokens_done]) - tokens_done
                parts += [_text_positions(position, text_tokens), block + position + text_tokens]
                counted_axes = block if counts_time else block[1:]
                position += text_tokens + int(counted_axes.max()) + 1
                tokens_done += text_tokens + block.shape[1]
                media_tokens_done += block.shape[1]
        parts.append(_text_positions(position, len(ids) - tokens_done))
        return np.concatenate(parts, axis=1).astype(np.int64)

    def patches(self, kind: MediaKind, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Normalised patches [patches, values] and their grid [1, 3], from uint8 [frames, 3, height, width]."""
        options = {"do_resize": False, "return_tensors": "pt", "input_data_format": "channels_first"}
        if kind == "image":
            result = self.processor.image_processor(images=[frames[0]], **options)
            return result["pixel_values"], result["image_grid_thw"]
        result = self.processor.video_processor(videos=[frames], do_sample_frames=False, **options)
        return result["pixel_values_videos"], result["video_grid_thw"]

    def model_inputs(self, prompt: Prompt) -> dict[str, Tensor]:
        inputs = {}
        for kind, key in (("image", "pixel_values"), ("video", "pixel_values_videos")):
            if media := [medium for medium in prompt.media if medium.shape.kind == kind]:
                patches = [self.patches(medium.shape.kind, channels_first(medium.pixels.get())) for medium in media]
                inputs[key], inputs[f"{kind}_grid_thw"] = join_patches(patches)
        return inputs


def _text_positions(first: int, count: int) -> np.ndarray:
    """[3, count], the same on every axis."""
    return np.tile(np.arange(first, first + count), (3, 1))


def join_patches(patches_and_grids: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Join several results of `QwenFormat.patches`."""
    patches, grids = zip(*patches_and_grids, strict=True)
    return torch.cat(patches), torch.cat(grids)


class PackedQwenVl(PackedModel):
    """The packed forward of Qwen2-VL and Qwen2.5-VL. A piece of a video is one step in time."""

    @property
    def patches_per_token(self) -> int:
        return self.format.merge**2

    @property
    def tower(self) -> Any:
        return self.model.model.visual

    @property
    def tower_blocks(self) -> nn.ModuleList:
        return self.tower.blocks

    def speed_up_tower(self) -> None:
        self.fast_tower = True
        self.tower.config._attn_implementation = TOWER_ATTENTION
        self.tower.patch_embed.forward = partial(embed_patches, self.tower.patch_embed.proj)
        align_products(self.tower)

    def pieces(self, shape: MediaShape) -> int:
        return self.format.grid(shape)[0]  # the tower never attends across time

    def piece_tokens(self, shape: MediaShape) -> int:
        _, height, width = self.format.grid(shape)
        return height * width

    def encode(self, spans: Sequence[Span]) -> Tensor:
        weight, step = next(self.tower.parameters()), self.format.frame_multiple
        inputs = []
        for medium, start, stop in spans:
            frames = channels_first(medium.pixels.get()[start * step : stop * step], weight.device)
            inputs.append(self.format.patches(medium.shape.kind, frames))
        patches, grids = join_patches(inputs)
        layout = self.tower_layout(grids, weight.device) if self.fast_tower else {"grid_thw": grids.to(weight.device)}
        return self.tower_features(self.tower(patches.to(weight.dtype), **layout))

    def tower_layout(self, grids: Tensor, device: torch.device) -> dict[str, Any]:
        """The tower's keyword arguments that follow from `grids` [spans, 3]: positions, and attention windows.

        They are computed on the host, because the tower would wait for the device to compute them itself. Its blocks
        pass `cu_seqlens` on to our attention untouched, so a whole `Varlen` travels under that name.
        """
        merge, vision = self.format.merge, self.tower.config
        frames = vision_utils.get_vision_cu_seqlens(grids)
        layout = {
            "grid_thw": grids,
            "position_ids": to_device(vision_utils.get_vision_position_ids(grids, merge), device),
            "cu_seqlens": Varlen.of_windows(frames.numpy(), self.kernels.attention, device),
            "max_seqlen": 0,  # unused, but the tower would compute it if it were missing
        }
        if window := getattr(vision, "window_size", None):  # Qwen2.5-VL
            order, windows = vision_utils.get_vision_window_index(grids, merge, window, vision.patch_size)
            layout["window_index"] = to_device(order, device)
            layout["cu_window_seqlens"] = Varlen.of_windows(windows.numpy(), self.kernels.attention, device)
            layout["max_window_seqlen"] = 0
        return layout

    def tower_features(self, output: Any) -> Tensor:
        """The features [tokens, feature_width] in the tower's output."""
        return output.pooler_output
