"""Gemma 3: sliding windows, square images of a fixed size, and image tokens that see each other."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Resampling
from torch import Tensor, nn

from easyr1.models.alignment import align_products
from easyr1.models.attention import TOWER_ATTENTION, ImageBlocks, Segment
from easyr1.models.device_ops import CPU
from easyr1.models.families.siglip import run_packed_siglip
from easyr1.models.head import HeadInput
from easyr1.models.layout import PackLayout
from easyr1.models.packed_model import PackedModel, Span
from easyr1.models.prompt_format import PromptFormat, Serving, channels_first
from easyr1.records import MediaKind, MediaShape, Prompt, Size


class Gemma3Format(PromptFormat):
    """Gemma 3's format. Every image is squeezed into one square, as with the processor's default of no pan-and-scan."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.resample = Resampling(self.processor.image_processor.resample)

    @property
    def placeholders(self) -> Mapping[MediaKind, str]:
        return {"image": self.processor.boi_token}

    def fit(self, kind: MediaKind, size: Size, row_has_video: bool) -> Size:
        square = self.processor.image_processor.size
        return Size(square["width"], square["height"])

    def serving(self, min_pixels: int | None, max_pixels: int | None) -> Serving:
        return Serving({}, str(tuple(self.fit("image", Size(1, 1), False))), options={"do_pan_and_scan": False})

    def processor_options(self, shape: MediaShape) -> dict[str, Any]:
        return {"do_pan_and_scan": False}

    def expansion(self, shape: MediaShape) -> str:
        return self.processor.full_image_sequence

    def pixel_values(self, frames: np.ndarray, device: torch.device = CPU) -> Tensor:
        """Normalised [images, 3, side, side], from uint8 [images, side, side, 3]."""
        options = {"do_pan_and_scan": False, "return_tensors": "pt", "input_data_format": "channels_first"}
        return self.processor.image_processor(images=list(channels_first(frames, device)), **options)["pixel_values"]

    def model_inputs(self, prompt: Prompt) -> dict[str, Tensor]:
        inputs = {"token_type_ids": torch.tensor(np.isin(prompt.ids, self.feature_ids))[None].long()}
        if prompt.media:
            inputs["pixel_values"] = torch.cat([self.pixel_values(medium.pixels.get()) for medium in prompt.media])
        return inputs


class PackedGemmaText(PackedModel):
    """The packed forward of a Gemma language model, whose head may be capped."""

    def head_input(self, hidden: Tensor) -> HeadInput:
        return super().head_input(hidden)._replace(cap=self.decoder.config.final_logit_softcapping)


class PackedWithImageBlocks(PackedModel):
    """A packed forward in which the tokens of one picture see each other, in some layers. A piece is one picture."""

    def opens_image_blocks(self, attention: Any) -> bool:
        """Whether they do in this attention module."""
        return True

    def install_attention(self) -> None:
        super().install_attention()
        for layer in self.decoder.layers:
            layer.self_attn.opens_image_blocks = self.opens_image_blocks(layer.self_attn)

    def layout(self, ids: np.ndarray, segments: Sequence[Segment], device: torch.device, compiled: bool) -> PackLayout:
        layout, in_image = super().layout(ids, segments, device, compiled), np.isin(ids, self.format.feature_ids)
        if not compiled and not in_image.any():
            return layout
        return replace(layout, image_blocks=ImageBlocks.of(segments, in_image, self.kernels.attention, device))

    def embed(self, ids: Tensor) -> Tensor:
        return super().embed(self.text_ids(ids))

    def text_ids(self, ids: Tensor) -> Tensor:
        """The ids with padding in place of media tokens, whose ids may lie past the end of the embedding."""
        for feature_id in self.format.feature_ids:
            ids = ids.masked_fill(ids == feature_id, self.decoder.config.pad_token_id)
        return ids

    def pieces(self, shape: MediaShape) -> int:
        return shape.frames


class PackedGemma3(PackedWithImageBlocks):
    """Gemma 3's packed forward. As in transformers, only the model without a tower caps its head."""

    @property
    def patches_per_token(self) -> int:
        return self.model.model.multi_modal_projector.kernel_size**2

    @property
    def tower(self) -> Any:
        return self.model.model.vision_tower

    @property
    def tower_blocks(self) -> nn.ModuleList:
        return self.tower.encoder.layers

    def speed_up_tower(self) -> None:
        self.fast_tower = True
        self.tower.config._attn_implementation = TOWER_ATTENTION
        align_products(self.tower)

    def piece_tokens(self, shape: MediaShape) -> int:
        return self.format.processor.image_seq_length

    def encode(self, spans: Sequence[Span]) -> Tensor:
        weight = next(self.tower.parameters())
        pixels = torch.cat([self.format.pixel_values(span.frames, weight.device) for span in spans]).to(weight.dtype)
        if self.fast_tower:
            hidden = run_packed_siglip(self.tower, pixels, self.tower.embeddings.position_ids, self.kernels.attention)
        else:
            hidden = self.tower(pixel_values=pixels).last_hidden_state
        return self.model.model.multi_modal_projector(hidden).flatten(0, 1)
