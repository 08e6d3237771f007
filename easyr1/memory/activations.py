"""The bytes that one pass of the learner takes on one rank, beside weights and gradients."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from easyr1.config.schema import Config
from easyr1.learner.packing import Budget
from easyr1.memory.model_size import ModelSize, Stack
from easyr1.models.head import _CHUNK_ELEMENTS
from easyr1.models.source import DTYPES
from easyr1.models.tower import FROZEN_BATCH_PATCHES

FP32 = 4


class Longest(NamedTuple):
    """The most tokens in a prompt, and the most that stand for its media."""

    prompt: int
    media: int


@dataclass(frozen=True)
class Load:
    """The fullest pack that the budget and the batch allow, before Ulysses splits it."""

    tokens: int
    response_tokens: int
    key_rows: int  # each response has a copy of its prompt's keys
    media_tokens: int
    is_one_of_several: bool

    @classmethod
    def of(cls, config: Config, longest: Longest, packed: bool, training: bool) -> "Load":
        actor, n, budget = config.worker.actor, config.worker.rollout.n, Budget.of(config, training)
        prompt, response = longest.prompt, config.data.max_response_length
        batch = actor.global_batch_size if training else config.data.rollout_batch_size
        groups = math.ceil(batch * actor.ulysses_size / config.learner_ranks)
        if not packed:
            rows = max(1, int(min(n, budget.responses, budget.tokens / (prompt + response))))
            tokens = rows * (prompt + response)
            return cls(tokens, rows * response, tokens, rows * longest.media, rows < groups * n)
        responses = int(min(groups * n, budget.responses))
        prompts = max(1, int(min(math.ceil(responses / n), budget.tokens / prompt)))
        unlimited = math.ceil(responses / n) * prompt + responses * response
        tokens = max(prompt + response, int(min(unlimited, budget.tokens)))
        return cls(
            tokens,
            min(responses * response, tokens - prompt),
            tokens + min(responses, prompts * n) * prompt,
            prompts * longest.media,
            tokens < groups * (prompt + n * response),
        )


class Activations:
    def __init__(self, config: Config, size: ModelSize, longest: Longest, training: bool) -> None:
        self.config, self.size, self.longest = config, size, longest
        actor = config.worker.actor
        full_kl = config.uses_kl and config.algorithm.kl_penalty == "full"
        self.with_reference = full_kl and config.algorithm.use_kl_loss == training  # both models run in one pass
        self.packed = actor.padding_free and size.can_pack
        self.load = Load.of(config, longest, self.packed, training)
        self.width = DTYPES[actor.fsdp.mp_param_dtype or "fp32"].itemsize
        self.ranks, self.compiled = actor.ulysses_size, config.compiles_layers and self.packed
        self.checkpointed = min(actor.model.layers_to_checkpoint, size.decoder.layers)  # if any, the tower is too
        self.tokens = self.load.tokens / self.ranks
        self.patches = self.load.media_tokens * size.patches_per_token / self.ranks
        if self.packed and not size.tower_trains:  # it takes one medium at a time, or on a GPU a batch of small ones
            batch = min(self.patches, FROZEN_BATCH_PATCHES) if config.trainer.device == "cuda" else 0
            self.patches = max(batch, longest.media * size.patches_per_token / self.ranks)

    @property
    def kept(self) -> float:
        """What the forward pass leaves for the backward pass."""
        decoder = self.size.decoder
        inputs = self.checkpointed * self.tokens * decoder.hidden * self.width
        layers = inputs + (decoder.layers - self.checkpointed) * self._decoder_layer()
        return layers + self.tokens * decoder.hidden * (FP32 + 2 * self.width) + self.kept_by_tower

    @property
    def kept_by_tower(self) -> float:
        if not (tower := self.size.tower) or not self.size.tower_trains:
            return 0.0
        per_patch = tower.hidden * self.width if self.checkpointed else self._saved_per_token(tower)
        return self.patches * (tower.layers * per_patch + 3 * tower.hidden * FP32 + tower.inputs * self.width)

    @property
    def layer_backward(self) -> float:
        """A decoder layer's backward pass, with its recomputation."""
        decoder = self.size.decoder
        gradients = self.tokens * 2 * (decoder.mlp + decoder.hidden) * self.width
        if self.compiled:  # it makes the activation, and the copies of the prompts' keys, only now
            gradients += max(self.tokens * decoder.mlp * self.width, 2 * self._keys())
        # A layer that is recomputed takes the place of one that was kept, unless there is none.
        return gradients + self._decoder_layer() * (self.checkpointed == decoder.layers)

    @property
    def tower_backward(self) -> float:
        if not (tower := self.size.tower) or not self.size.tower_trains:
            return 0.0
        recomputed = self._saved_per_token(tower) * bool(self.checkpointed)
        return self.patches * (recomputed + ((2 + self.compiled) * tower.mlp + 2 * tower.hidden) * self.width)

    @property
    def inference(self) -> float:
        """The most that a pass without gradients holds at once."""
        decoder, tower = self.size.decoder, self.size.tower
        in_decoder = self.tokens * inference_bytes(decoder, self.width)
        in_attention = self._keys() + self.tokens * 4 * (decoder.hidden + decoder.queries) * self.width
        in_tower = self.patches * inference_bytes(tower, self.width) if tower else 0
        return max(in_decoder, in_attention, in_tower, self.head(backward=False))

    def head(self, backward: bool) -> float:
        """Logits and their temporaries. The packed path holds one chunk of rows, and the plain path all of them."""
        config, width, vocabulary = self.config, self.width, self.size.vocabulary
        rows, device = min(self.tokens, self.load.response_tokens), config.trainer.device
        hidden = rows * self.size.decoder.hidden * width * (1 + backward)
        extra = (width + 3 * FP32) * self.with_reference
        sorting = 6 * FP32 * (config.worker.rollout.top_p < 1)  # values, their int64 places, and running sums
        if not self.packed:
            every_position = self.tokens * vocabulary * width
            return every_position + rows * vocabulary * (width + 3 * FP32 + extra + sorting)
        fused = config.worker.actor.use_torch_compile and device == "cuda"
        chunk = min(rows, max(1, _CHUNK_ELEMENTS[device] // vocabulary)) * vocabulary
        forward = chunk * (width + FP32 * (1 if fused else 3) + extra + sorting)
        if not backward:
            return hidden + forward
        copies = 1 if fused else 2 + 2 * bool(config.algorithm.entropy_coef)
        logits = width * (1 + (chunk < rows * vocabulary) + (width < FP32))  # the last chunk's gradient is still held
        weight_gradient = self.size.head.trained * FP32  # summed over the chunks in fp32
        rounded = self.size.head.trained * width * (width < FP32)
        in_loop = chunk * (logits + copies * FP32 + extra)
        return hidden + max(forward, weight_gradient + max(in_loop, 2 * chunk * width + rounded))

    def _decoder_layer(self) -> float:
        decoder = self.size.decoder
        if self.compiled:
            exchanged = 2 * (decoder.queries + decoder.keys) * self.width if self.ranks > 1 else 0
            return self.tokens * (self._saved_per_token(decoder) + exchanged)
        return self.tokens * (self._saved_per_token(decoder) - 2 * decoder.keys * self.width) + self._keys()

    def _keys(self) -> float:
        """Ulysses repeats key heads until the ranks divide them."""
        decoder = self.size.decoder
        return self.load.key_rows * 2 * decoder.keys * self.width / math.gcd(self.ranks, decoder.key_heads)

    def _saved_per_token(self, stack: Stack) -> float:
        """By one layer: two norms, which work in fp32, attention's inputs and output, and a gated MLP's four.

        A compiled layer keeps only its input, and what its products and its attention return.
        """
        if self.compiled:
            return 2 * (stack.hidden + stack.queries + stack.keys + stack.mlp) * self.width
        norms = 2 * stack.hidden * (FP32 + 2 * self.width)
        head_norms = (stack.queries + stack.keys) * (FP32 + self.width) * stack.norms_heads
        return norms + head_norms + (2 * stack.queries + 2 * stack.keys + 4 * stack.mlp) * self.width


def inference_bytes(stack: Stack, width: int) -> int:
    """Per token, at the widest point of a layer that keeps nothing. Pixels are normalised in fp32, and then joined."""
    return (3 * stack.mlp + 4 * stack.hidden) * width + 2 * stack.inputs * FP32
