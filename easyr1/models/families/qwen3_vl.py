"""Qwen3-VL, dense and MoE: timestamps as text, and tower features added to the first decoder layers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import vision_utils

from easyr1.models.device_ops import to_device
from easyr1.models.families.qwen_vl import PackedQwenVl, QwenFormat
from easyr1.models.prompt_format import TRANSFORMERS_VERSION, PromptFormat, video_metadata
from easyr1.records import MediaShape


class Qwen3Format(QwenFormat):
    """Qwen3-VL's format. A video is a series of pictures, each after its timestamp in text."""

    # The chat template puts a video between these marks, and the expansion puts each of its pictures between them.
    # From 5.25 on, transformers drops the outer pair. So does vLLM beside it.
    drops_outer_marks = TRANSFORMERS_VERSION >= (5, 25)

    def encode(self, text: str, shapes: Sequence[MediaShape]) -> np.ndarray:
        if self.drops_outer_marks:
            video, processor = self.placeholders["video"], self.processor
            text = text.replace(processor.vision_start_token + video + processor.vision_end_token, video)
        return super().encode(text, shapes)

    def expansion(self, shape: MediaShape) -> str:
        if shape.kind == "image":
            return super().expansion(shape)
        steps, height, width = self.grid(shape)
        grid = torch.tensor([[steps, height * self.merge, width * self.merge]])
        return self.processor.replace_video_token(
            {"video_grid_thw": grid, "video_metadata": [video_metadata(shape)]}, 0
        )

    def media_tokens(self, shape: MediaShape) -> int:
        if shape.kind == "image":
            return super().media_tokens(shape)
        return PromptFormat.media_tokens(self, shape)  # the timestamps have to be tokenised

    def position_blocks(self, shape: MediaShape) -> Iterator[np.ndarray]:
        steps, height, width = self.grid(shape)
        for _ in range(steps):
            yield np.indices((1, height, width)).reshape(3, -1)


class PackedQwen3Tower(PackedQwenVl):
    """The packed forward with Qwen3-VL's tower, which adds learned positions to the rotary ones."""

    def tower_layout(self, grids: Tensor, device: torch.device) -> dict[str, Any]:
        tower = self.tower
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grids,
            tower.num_grid_per_side,
            tower.interpolation_mode,
            tower.interpolation_align_corners,
            self.format.merge,
        )
        learned_positions = {"interp_indices": to_device(indices, device), "interp_weights": to_device(weights, device)}
        return super().tower_layout(grids, device) | learned_positions


class PackedQwen3Vl(PackedQwen3Tower):
    """Qwen3-VL's packed forward. Some tower blocks give extra "deep-stack" features, one set per early layer."""

    @property
    def feature_width(self) -> int:
        return super().feature_width * (1 + len(self.model.config.vision_config.deepstack_visual_indexes))

    def tower_features(self, output: Any) -> Tensor:
        # Side by side, the deep-stack features are cached, gathered and sliced with the main ones.
        return torch.cat([output.pooler_output, *output.deepstack_features], dim=1)

    def install_attention(self) -> None:
        super().install_attention()
        # transformers adds the features under a mask, and indexing by a mask waits for the device.
        self.decoder._deepstack_process = lambda hidden, rows, features: hidden.index_add(1, rows, features[None])

    def decoder_arguments(self, media_rows: Tensor, features: Tensor) -> dict[str, Any]:
        deep_stack = features.split(self.decoder.config.hidden_size, dim=1)[1:]
        return {"visual_pos_masks": media_rows, "deepstack_visual_embeds": list(deep_stack)}
