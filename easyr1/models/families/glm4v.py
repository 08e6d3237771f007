"""GLM-4.1V to GLM-4.6V, dense and MoE: Qwen's kind of tower and positions, with each step of a video as an image."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import vision_utils
from transformers.models.glm4v.image_processing_glm4v import smart_resize

from easyr1.models.device_ops import to_device
from easyr1.models.families.qwen3_vl import Qwen3Format
from easyr1.models.families.qwen_vl import PackedQwenVl, join_patches
from easyr1.models.prompt_format import Serving, channels_first
from easyr1.models.varlen import Varlen
from easyr1.records import MediaKind, MediaShape, Prompt


class GlmFormat(Qwen3Format):
    """GLM-4V's format. A video is a series of images, each before its timestamp in text."""

    drops_outer_marks = False

    def resized(self, height: int, width: int, min_pixels: int, max_pixels: int) -> tuple[int, int]:
        frames = self.frame_multiple  # the limits count an image once for each frame of a patch
        return smart_resize(frames, height, width, frames, self.token_side, min_pixels, max_pixels)

    def serving(self, min_pixels: int | None, max_pixels: int | None) -> Serving:
        frames, base = self.frame_multiple, self.processor.image_processor.size
        size = (
            super().serving(min_pixels and frames * min_pixels, max_pixels and frames * max_pixels).image_limits["size"]
        )
        limits = f"{frames}, {self.token_side}, {base['shortest_edge']}, {base['longest_edge']}"
        return Serving(
            {"size": size},
            f"smart_resize({frames}, *size[::-1], {limits})[::-1]",
            f"from {smart_resize.__module__} import smart_resize",
            {"do_resize": False},
        )

    def expansion(self, shape: MediaShape) -> str:
        if self.position_convention == "paper":  # vLLM writes whole seconds, where GLM-4.6V's processor writes tenths
            shape = replace(shape, timestamps=tuple(float(int(seconds)) for seconds in shape.timestamps))
        return super().expansion(shape)

    def patches(self, kind: MediaKind, frames: Tensor) -> tuple[Tensor, Tensor]:
        patches, grid = super().patches(kind, frames)
        steps, height, width = grid[0].tolist()
        return patches, torch.tensor([[1, height, width]] * steps)

    def model_inputs(self, prompt: Prompt) -> dict[str, Tensor]:
        # Both kinds share one token id, so transformers' forward cannot take a video beside an image. All go as images.
        if not prompt.media:
            return {}
        patches = [self.patches(medium.shape.kind, channels_first(medium.pixels.get())) for medium in prompt.media]
        return dict(zip(("pixel_values", "image_grid_thw"), join_patches(patches), strict=True))


class PackedGlm(PackedQwenVl):
    """GLM-4V's packed forward."""

    def tower_layout(self, grids: Tensor, device: torch.device) -> dict[str, Any]:
        # This tower computes with `cu_seqlens` itself, so the `Varlen` travels beside it.
        frames = vision_utils.get_vision_cu_seqlens(grids)
        windows = Varlen.of_windows(frames.numpy(), self.kernels.attention, device)
        on_device = {"cu_seqlens": to_device(frames, device), "grid_thw": to_device(grids, device), "windows": windows}
        return super().tower_layout(grids, device) | on_device
