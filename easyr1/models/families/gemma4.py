"""Gemma 4: per-layer inputs, keys shared between layers, and images that keep their aspect within a token budget."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

from easyr1.messages import UserError
from easyr1.models.attention import TOWER_ATTENTION
from easyr1.models.device_ops import to_device
from easyr1.models.families.gemma3 import PackedGemmaText, PackedWithImageBlocks
from easyr1.models.layout import Layout
from easyr1.models.packed_model import Span
from easyr1.models.prompt_format import PromptFormat, Serving, channels_first
from easyr1.models.varlen import Varlen
from easyr1.records import MediaKind, MediaShape, Prompt

_BUDGETS = (70, 140, 280, 560, 1120)  # the numbers of tokens per picture that the model was trained on


class Gemma4Format(PromptFormat):
    """Gemma 4's format. The processor scales each picture to fill a budget of tokens, and does so from its own size."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        images = self.processor.image_processor
        self.token_side = images.patch_size * images.pooling_kernel_size  # pixels
        image_budget = images.max_soft_tokens
        if self.max_pixels:  # even a small image is scaled up to its budget
            within = [budget for budget in _BUDGETS if budget * self.token_side**2 <= self.max_pixels]
            image_budget = min(image_budget, max(within, default=_BUDGETS[0]))
        self.budgets = {"image": image_budget, "video": self.processor.video_processor.max_soft_tokens}

    @property
    def placeholders(self) -> Mapping[MediaKind, str]:
        return {"image": self.processor.image_token, "video": self.processor.video_token}

    @cached_property
    def reserved_ids(self) -> set[int]:
        return (super().reserved_ids | {self.model_config.audio_token_id}) - {None}

    def grid(self, shape: MediaShape) -> tuple[int, int]:
        """A picture's height and width in tokens."""
        images = self.processor.image_processor
        pooling, (width, height) = images.pooling_kernel_size, shape.size
        most_patches = self.budgets[shape.kind] * pooling**2
        height, width = get_aspect_ratio_preserving_size(height, width, images.patch_size, most_patches, pooling)
        return height // self.token_side, width // self.token_side

    def with_max_pixels(self, max_pixels: int | None) -> PromptFormat:
        other = Gemma4Format(self.processor, self.model_config, max_pixels, self.position_convention)
        if other.budgets != self.budgets:
            raise UserError(
                "this model has one budget of image tokens for a whole run. Leave max_pixels to data.max_pixels"
            )
        return self

    def serving(self, min_pixels: int | None, max_pixels: int | None) -> Serving:
        return Serving({"max_soft_tokens": self.budgets["image"]}, options={})

    def processor_options(self, shape: MediaShape) -> dict[str, Any]:
        return {"max_soft_tokens": self.budgets[shape.kind]}

    def expansion(self, shape: MediaShape) -> str:
        features = self.placeholders[shape.kind] * int(np.prod(self.grid(shape)))
        picture = self.processor.boi_token + features + self.processor.eoi_token
        if shape.kind == "image":
            return picture
        times = (divmod(int(round(timestamp, 3)), 60) for timestamp in shape.timestamps)  # to `video_metadata`'s ticks
        return " ".join(f"{minutes:02d}:{seconds:02d} {picture}" for minutes, seconds in times)

    def patches(self, kind: MediaKind, frames: np.ndarray) -> tuple[Tensor, Tensor]:
        """Patches [frames, patches, values] and their x and y [frames, patches, 2], padded to the budget."""
        options = {"max_soft_tokens": self.budgets[kind], "return_tensors": "pt", "input_data_format": "channels_first"}
        result = self.processor.image_processor(images=list(channels_first(frames)), **options)
        return result["pixel_values"], result["image_position_ids"]

    def model_ids(self, ids: np.ndarray) -> np.ndarray:
        # transformers 5.19's forward fails on every video. Frames go as images, which it treats in the same way.
        return np.where(np.isin(ids, self.feature_ids), self.model_config.image_token_id, ids)

    def model_inputs(self, prompt: Prompt) -> dict[str, Tensor]:
        inputs = {"mm_token_type_ids": torch.tensor(np.isin(prompt.ids, self.feature_ids))[None].long()}
        if prompt.media:
            parts = [self.patches(medium.shape.kind, medium.pixels.get()) for medium in prompt.media]
            inputs["pixel_values"] = pad_sequence([row for values, _ in parts for row in values], batch_first=True)
            inputs["image_position_ids"] = pad_sequence([row for _, places in parts for row in places], True, -1)
        return inputs


class PackedGemma4Text(PackedGemmaText):
    """The packed forward of Gemma 4's language model."""

    def install_attention(self) -> None:
        super().install_attention()
        attentions = [layer.self_attn for layer in self.decoder.layers]
        shared_types = {attention.layer_type for attention in attentions if attention.is_kv_shared_layer}
        owners = {attention.layer_type: attention for attention in attentions if attention.store_full_length_kv}
        for attention in attentions:
            attention.store_full_length_kv &= attention.layer_type in shared_types  # else it costs a graph of its own
            if attention.is_kv_shared_layer:  # an engine then finds the keys in the cache of the layer that made them
                attention.layer_idx = owners[attention.layer_type].layer_idx

    def embed(self, ids: Tensor) -> Tensor:
        """The embeddings, and beside them those for each layer's own input: [tokens, hidden + layers x width]."""
        if not self.decoder.hidden_size_per_layer_input:
            return super().embed(ids)
        return torch.cat([super().embed(ids), self.decoder.embed_tokens_per_layer(ids)], dim=1)

    def hidden_states(
        self,
        embeddings: Tensor,
        positions: Tensor,
        media_rows: Tensor | None,
        features: Tensor | None,
        layout: Layout,
        **extra: Any,
    ) -> Tensor:
        if width := self.decoder.hidden_size_per_layer_input:
            hidden_size = self.decoder.config.hidden_size
            embeddings, per_layer = embeddings.split([hidden_size, embeddings.shape[1] - hidden_size], dim=1)
            embeddings, extra["per_layer_inputs"] = embeddings.contiguous(), per_layer.unflatten(1, (-1, width))[None]
        return super().hidden_states(embeddings, positions, media_rows, features, layout, **extra)


class PackedGemma4(PackedWithImageBlocks, PackedGemma4Text):
    """Gemma 4's packed forward. Its tower runs without the padding that the processor adds."""

    def opens_image_blocks(self, attention: Any) -> bool:
        return attention.is_sliding and self.decoder.config.use_bidirectional_attention == "vision"

    @property
    def tower(self) -> Any:
        return self.model.model.vision_tower

    @property
    def patches_per_token(self) -> int:
        return self.tower.config.pooling_kernel_size**2

    @property
    def tower_blocks(self) -> nn.ModuleList:
        return self.tower.encoder.layers

    def speed_up_tower(self) -> None:
        self.fast_tower = True
        self.tower.config._attn_implementation = TOWER_ATTENTION

    def piece_tokens(self, shape: MediaShape) -> int:
        return int(np.prod(self.format.grid(shape)))

    def encode(self, spans: Sequence[Span]) -> Tensor:
        device = self.tower.patch_embedder.position_embedding_table.device
        patches, places, grids = list[Tensor](), list[Tensor](), []
        for span in spans:
            shape = span.medium.shape
            count = self.piece_tokens(shape) * self.patches_per_token
            values, positions = self.format.patches(shape.kind, span.frames)
            patches += to_device(values[:, :count], device)
            places += to_device(positions[:, :count], device)
            grids += [self.format.grid(shape)] * len(values)
        if self.fast_tower:
            pooled = self._packed_tower(torch.cat(patches)[None], torch.cat(places)[None], grids)
        else:
            pictures = zip(patches, places, strict=True)
            pooled = torch.cat([self.tower(values[None], place[None]).last_hidden_state for values, place in pictures])
        return self.model.model.embed_vision(pooled)

    def _packed_tower(self, patches: Tensor, places: Tensor, grids: list[tuple[int, int]]) -> Tensor:
        """The tower on pictures that lie end to end, as `patches` [1, patches, values]. Returns [tokens, width]."""
        tower, side = self.tower, self.tower.config.pooling_kernel_size
        counts = [height * width * side**2 for height, width in grids]
        windows = Varlen.of_windows(np.cumsum([0, *counts]), self.kernels.attention, patches.device)
        hidden = tower.patch_embedder(patches, places, places.new_zeros(places.shape[:2], dtype=torch.bool))
        # The blocks read only the last size of the positions. As floats, their tokens are marked like any state's.
        positions = {"position_embeddings": tower.encoder.rotary_emb(hidden, places), "position_ids": places.float()}
        for block in tower.encoder.layers:
            hidden = block(hidden, attention_mask=windows, **positions)
        pictures = zip(hidden[0].float().split(counts), grids, strict=True)
        means = [states.view(height, side, width, side, -1).mean((1, 3)) for states, (height, width) in pictures]
        pooled = (
            torch.cat([mean.flatten(0, 1) for mean in means]).to(hidden.dtype).float() * tower.pooler.root_hidden_size
        )
        if tower.config.standardize:
            pooled = (pooled - tower.std_bias.float()) * tower.std_scale.float()
        return pooled.to(hidden.dtype)
