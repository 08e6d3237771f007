"""SmolVLM and SmolVLM2: square tiles of a fixed size, and video as captioned frames."""

import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers.models.smolvlm import processing_smolvlm

from easyr1.models.alignment import align_products
from easyr1.models.attention import TOWER_ATTENTION
from easyr1.models.device_ops import CPU, to_device
from easyr1.models.families.siglip import run_packed_siglip
from easyr1.models.packed_model import PackedModel, Span
from easyr1.models.prompt_format import PromptFormat, Serving, channels_first
from easyr1.records import MediaKind, MediaShape, Message, Prompt, Size


class SmolFormat(PromptFormat):
    """SmolVLM's format. An image is a grid of tiles plus a scaled-down overview, and a video's frame is one tile."""

    resample = Image.Resampling.LANCZOS

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        images = self.processor.image_processor
        self.tile = images.max_image_size["longest_edge"]
        # The processor scales every image up to its longest edge, so `max_pixels` has to bound that edge.
        self.longest_edge = images.size["longest_edge"] if images.do_image_splitting else self.tile
        if self.max_pixels:
            self.longest_edge = min(self.longest_edge, max(1, math.isqrt(self.max_pixels) // self.tile) * self.tile)

    @property
    def placeholders(self) -> Mapping[MediaKind, str]:
        return {"image": "<image>", "video": "<video>"}

    def with_max_pixels(self, max_pixels: int | None) -> PromptFormat:
        return SmolFormat(self.processor, self.model_config, max_pixels, self.position_convention)

    def _apply_template(self, messages: list[Message], tools: list[Any] | None, opens_reply: bool = True) -> str:
        # The published templates drop video parts, so the placeholder goes in as text.
        def spelled(part: dict[str, Any]) -> dict[str, Any]:
            return {"type": "text", "text": "<video>"} if part["type"] == "video" else part

        messages = [{**message, "content": list(map(spelled, message["content"]))} for message in messages]
        return super()._apply_template(messages, tools, opens_reply)

    def fit(self, kind: MediaKind, size: Size, row_has_video: bool) -> Size:
        # Frames are never tiled, and an engine that runs the processor tiles either all of a prompt's pictures or none.
        if row_has_video or self.longest_edge <= self.tile:
            return Size(self.tile, self.tile)
        rows, columns = self.processor.image_processor.get_number_of_image_patches(
            size.height, size.width, {"size": {"longest_edge": self.longest_edge}}
        )[1:]
        return Size(columns * self.tile, rows * self.tile)

    def serving(self, min_pixels: int | None, max_pixels: int | None) -> Serving:
        edge = SmolFormat(self.processor, self.model_config, max_pixels, self.position_convention).longest_edge
        limits = {"size": {"longest_edge": edge}, "do_image_splitting": edge > self.tile}
        return Serving(limits) if edge > self.tile else Serving(limits, str((edge, edge)), options={"do_resize": False})

    def tiling(self, shape: MediaShape) -> tuple[int, int]:
        """Rows and columns of tiles beside the overview, or zeros for the overview alone."""
        rows, columns = shape.size.height // self.tile, shape.size.width // self.tile
        return (rows, columns) if rows * columns > 1 else (0, 0)

    def expansion(self, shape: MediaShape) -> str:
        picture = processing_smolvlm.get_image_prompt_string(
            *self.tiling(shape), self.processor.image_seq_len, "<fake_token_around_image>", "<image>", "<global-img>"
        )
        return self._captioned(shape, picture)

    def _captioned(self, shape: MediaShape, picture: str) -> str:
        """A medium's text, given that of one picture. A video gets an introduction, and a time before each frame."""
        if shape.kind == "image":
            return picture
        from num2words import num2words

        length = timedelta(seconds=int(shape.duration))
        intro = processing_smolvlm.DEFAULT_VIDEO_INTRO.format(
            frame_count=num2words(shape.frames), video_duration=length
        )
        frames = ""
        for timestamp in shape.timestamps:
            minutes, seconds = divmod(int(timestamp), 60)
            frames += processing_smolvlm.FRAME_TIMESTAMP_MESSAGE.format(timestamp=f"{minutes:02d}:{seconds:02d}")
            frames += picture
        return intro + frames + processing_smolvlm.DEFAULT_MEDIA_OUTTRO

    def processor_options(self, shape: MediaShape) -> dict[str, Any]:
        """The options with which the image processor tiles a picture that `fit` has sized, and does not resize it."""
        tiled = any(self.tiling(shape))
        edge = max(shape.size) if tiled else self.tile
        return {"do_resize": False, "do_image_splitting": tiled, "size": {"longest_edge": edge}}

    def tiles(self, shape: MediaShape, frames: np.ndarray, device: torch.device = CPU) -> Tensor:
        """Normalised [tiles, 3, side, side], from uint8 [frames, height, width, 3]."""
        images = self.processor.image_processor
        if any(self.tiling(shape)):
            options = self.processor_options(shape) | {"return_tensors": "pt", "do_pad": False}
            return to_device(images(images=[[Image.fromarray(frames[0])]], **options)["pixel_values"][0], device)
        mean, std = to_device(torch.tensor([images.image_mean, images.image_std]), device)[:, :, None, None]
        return (channels_first(frames, device) * images.rescale_factor - mean) / std

    def model_inputs(self, prompt: Prompt) -> dict[str, Tensor]:
        tiles = [self.tiles(medium.shape, medium.pixels.get()) for medium in prompt.media]
        return {"pixel_values": torch.cat(tiles)[None]} if tiles else {}

    def unexpanded_text(self, text: str, shapes: Sequence[MediaShape]) -> str:
        # A video is written out as its captions, with an image's placeholder for each frame.
        return self.substitute(text, shapes, [self._captioned(shape, "<image>") for shape in shapes])


class PackedSmolVlm(PackedModel):
    """SmolVLM's packed forward. A piece of a medium is one picture, with all its tiles."""

    @property
    def patches_per_token(self) -> int:
        return self.model.config.scale_factor**2

    @property
    def tower(self) -> Any:
        return self.model.model.vision_model

    @property
    def tower_blocks(self) -> nn.ModuleList:
        return self.tower.encoder.layers

    def speed_up_tower(self) -> None:
        self.fast_tower = True
        self.tower.config._attn_implementation = TOWER_ATTENTION
        align_products(self.tower)

    def pieces(self, shape: MediaShape) -> int:
        return shape.frames

    def piece_tokens(self, shape: MediaShape) -> int:
        return (math.prod(self.format.tiling(shape)) + 1) * self.format.processor.image_seq_len

    def encode(self, spans: Sequence[Span]) -> Tensor:
        weight = next(self.tower.parameters())
        tiles = [
            self.format.tiles(medium.shape, medium.pixels.get()[start:stop], weight.device)
            for medium, start, stop in spans
        ]
        pixels = torch.cat(tiles).to(weight.dtype)
        if self.fast_tower:
            hidden = run_packed_siglip(self.tower, pixels, self._patch_positions, self.kernels.attention)
        else:
            hidden = self.tower(pixel_values=pixels).last_hidden_state
        return self.model.model.connector(hidden).flatten(0, 1)

    @cached_property
    @torch.no_grad()
    def _patch_positions(self) -> Tensor:
        """The position embedding's indices [1, patches], which are the same for every tile.

        transformers rounds them in the model's dtype, so they are recorded from one call of its code on a blank tile.
        """
        embeddings, tile, seen = self.tower.embeddings, self.format.tile, []
        blank = embeddings.patch_embedding.weight.new_zeros(1, 3, tile, tile)
        whole = blank.new_ones(1, tile // self.tower.patch_size, tile // self.tower.patch_size, dtype=torch.bool)
        with embeddings.position_embedding.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
            embeddings(blank, whole)
        return seen[0]
