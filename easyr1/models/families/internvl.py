"""InternVL in transformers' format: an image is square tiles and a thumbnail, and a video is one tile per frame."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from easyr1.messages import UserError
from easyr1.models.device_ops import to_device
from easyr1.models.packed_model import PackedModel, Span
from easyr1.models.prompt_format import PromptFormat, Serving, channels_first
from easyr1.records import MediaKind, MediaShape, Prompt, Size


class InternVlFormat(PromptFormat):
    """InternVL's format. The processor resizes images itself, since it picks their tiles by their original size."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        images = self.processor.image_processor
        self.tile = Size(images.size["width"], images.size["height"])
        most_tiles = images.max_patches
        if self.max_pixels:  # even a small image may be scaled up to fill the most tiles
            most_tiles = min(
                most_tiles, max(images.min_patches, self.max_pixels // (self.tile.width * self.tile.height))
            )
        self.tiling_options = {"crop_to_patches": True, "max_patches": most_tiles}

    @property
    def placeholders(self) -> Mapping[MediaKind, str]:
        return {"image": self.processor.image_token, "video": self.processor.video_token}

    def with_max_pixels(self, max_pixels: int | None) -> PromptFormat:
        other = InternVlFormat(self.processor, self.model_config, max_pixels, self.position_convention)
        if other.tiling_options != self.tiling_options:
            raise UserError("this model has one number of tiles for a whole run. Leave max_pixels to data.max_pixels")
        return self

    def serving(self, min_pixels: int | None, max_pixels: int | None) -> Serving:
        return Serving(self.tiling_options, options={})

    def fit(self, kind: MediaKind, size: Size, row_has_video: bool) -> Size:
        return self.tile if kind == "video" else size

    def processor_options(self, shape: MediaShape) -> dict[str, Any]:
        return self.tiling_options

    def tokens_per_picture(self, shape: MediaShape) -> int:
        """The number of features of an image, or of one frame."""
        count = self.processor.image_processor.get_number_of_image_patches
        return count(shape.size.height, shape.size.width, self.tiling_options) * self.processor.image_seq_length

    def expansion(self, shape: MediaShape) -> str:
        features = self.processor.image_token * self.tokens_per_picture(shape)
        return _captioned(shape, self.processor.start_image_token + features + self.processor.end_image_token)

    def unexpanded_text(self, text: str, shapes: Sequence[MediaShape]) -> str:
        # A video is written out as its captions, with an image's placeholder for each frame.
        return self.substitute(text, shapes, [_captioned(shape, self.processor.image_token) for shape in shapes])

    def tiles(self, frames: np.ndarray) -> Tensor:
        """Normalised [tiles, 3, side, side], from uint8 [frames, height, width, 3]."""
        options = self.tiling_options | {"return_tensors": "pt", "input_data_format": "channels_first"}
        return self.processor.image_processor(images=list(channels_first(frames)), **options)["pixel_values"]

    def model_inputs(self, prompt: Prompt) -> dict[str, Tensor]:
        tiles = [self.tiles(medium.pixels.get()) for medium in prompt.media]
        return {"pixel_values": torch.cat(tiles)} if tiles else {}


def _captioned(shape: MediaShape, picture: str) -> str:
    """A medium's text, given that of one picture."""
    if shape.kind == "image":
        return picture
    return "\n".join(f"Frame{index + 1}: {picture}" for index in range(shape.frames))


class PackedInternVl(PackedModel):
    """InternVL's packed forward. A piece of a medium is one picture, with all its tiles."""

    compiles_tower = False  # its blocks pass no argument on to their attention

    @property
    def patches_per_token(self) -> int:
        return round(self.model.config.downsample_ratio**-2)

    @property
    def tower_blocks(self) -> nn.ModuleList:
        return self.model.model.vision_tower.encoder.layer

    def speed_up_tower(self) -> None:
        self.fast_tower = True  # tiles of one size are a plain batch, which SDPA takes in one call as it is

    def pieces(self, shape: MediaShape) -> int:
        return shape.frames

    def piece_tokens(self, shape: MediaShape) -> int:
        return self.format.tokens_per_picture(shape)

    def encode(self, spans: Sequence[Span]) -> Tensor:
        weight = next(self.tower_blocks.parameters())
        tiles = torch.cat([self.format.tiles(span.frames) for span in spans])
        pixels = to_device(tiles, weight.device).to(weight.dtype)
        return self.model.model.get_image_features(pixels, return_dict=True).pooler_output.flatten(0, 1)
