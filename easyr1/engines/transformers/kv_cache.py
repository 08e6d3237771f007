"""The KV cache. A prompt's keys and values are stored once, and read once per step, for all of its responses.

A recurrent layer keeps a state of a fixed size instead, and each response starts from a copy of its prompt's.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from easyr1.models.delta_rule import RuleInput, rule_step
from easyr1.models.kernels import CAUSAL, Mask
from easyr1.models.layer_shapes import AttentionShape, StateShape
from easyr1.models.layout import PackLayout
from easyr1.models.recurrence import MixerInput, convolve_step

_GROWTH = 128  # tokens by which the responses' room grows at least


class CacheShape(NamedTuple):
    """The sizes of what a model's layers keep, by the layer's number."""

    keys: dict[int, AttentionShape]
    states: dict[int, StateShape]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(
        cls, layers: Sequence[AttentionShape | StateShape], dtype: torch.dtype, device: torch.device
    ) -> "CacheShape":
        keys = {i: each for i, each in enumerate(layers) if isinstance(each, AttentionShape) and not each.shares_keys}
        return cls(keys, {i: each for i, each in enumerate(layers) if isinstance(each, StateShape)}, dtype, device)

    @property
    def bytes_per_token(self) -> int:
        return sum(2 * layer.key_heads * layer.dim for layer in self.keys.values()) * self.dtype.itemsize

    @property
    def bytes_per_state(self) -> int:
        """What the recurrent layers keep for one sequence."""
        history = sum((layer.convolution - 1) * layer.channels for layer in self.states.values())
        return 4 * sum(layer.state_size for layer in self.states.values()) + history * self.dtype.itemsize

    def zeros(self, layer: int, rows: int, tokens: int) -> Tensor:
        """Room for one layer's keys and values: [2, rows, heads, tokens, dim]."""
        shape = self.keys[layer]
        return torch.zeros(2, rows, shape.key_heads, tokens, shape.dim, dtype=self.dtype, device=self.device)

    def zero_states(self, layer: int, rows: int) -> list[Tensor]:
        """Room for a recurrent layer: the last queries, keys and values before its convolution, then its state."""
        key_heads, value_heads, key_dim, value_dim, width = self.states[layer]
        sizes = [(key_heads, key_dim), (key_heads, key_dim), (value_heads, value_dim)]
        history = [torch.zeros(rows, width - 1, *size, dtype=self.dtype, device=self.device) for size in sizes]
        return [*history, torch.zeros(rows, value_heads, key_dim, value_dim, device=self.device)]


class SharedPromptCache:
    """The keys and values of one decode batch, and the attention over them.

    Each live response is a row. All rows began together, so they have the same length. To let all of a prompt's
    responses query its keys in one product, each row also has a slot in a grid of [prompts, slots_per_prompt]. With
    three responses to prompt A and two to prompt B:

        grid of slots     rows       A0 A1 A2 B0 B1      once A1 has ended     A0 B1 A2 B0
        A: 0 1 2          slots      0  1  2  3  4                             0  4  2  3
        B: 3 4 5

    A row attends to its prompt and to its own tokens separately, and the two results are mixed by their softmax masses.
    """

    def __init__(self, shape: CacheShape, prompt_lengths: list[int], counts: list[int], max_tokens: int) -> None:
        """`counts` has the number of responses to each prompt, and `max_tokens` is the longest that one may get."""
        self.shape, self.max_tokens = shape, max_tokens
        self.length = 0  # response tokens in each row
        self.slots_per_prompt = max(counts)
        # By layer: [2, prompts, heads, longest prompt, dim], and [2, rows, heads, capacity, dim].
        self.prompts = {layer: shape.zeros(layer, len(counts), max(prompt_lengths)) for layer in shape.keys}
        self.responses = {layer: shape.zeros(layer, sum(counts), 0) for layer in shape.keys}
        self.capacity = 0
        # By layer. Each tensor has one row per prompt at first, and one per response from the first `add_token` on.
        self.states = {layer: shape.zero_states(layer, len(counts)) for layer in shape.states}
        lengths = torch.tensor(prompt_lengths, device=shape.device)
        # int64 [prompts, 1, 1, longest prompt]: 1 at a prompt's last token, 2 before that, and below 1 past its end.
        self.from_end = (lengths[:, None] - torch.arange(max(prompt_lengths), device=shape.device))[:, None, None]
        slots: list[int] = []
        for prompt, count in enumerate(counts):
            first = prompt * self.slots_per_prompt
            slots += range(first, first + count)
        self._set_slots(slots)

    def _set_slots(self, slots: list[int]) -> None:
        self.slots = slots
        self.slot_index = torch.tensor(slots, dtype=torch.long, device=self.shape.device)

    def _of_prompt(self, index: int, length: int) -> list[Tensor]:
        """Views of all that is stored of prompt number `index`, before the first `add_token`."""
        keys = [layer[:, index, :, :length] for layer in self.prompts.values()]
        return keys + [tensor[index] for layer in self.states.values() for tensor in layer]

    def read_prompt(self, index: int, length: int, hidden: Tensor) -> Tensor:
        """A prompt's keys, values and states, and then its last `hidden` state, as one flat tensor of bytes."""
        parts = [*self._of_prompt(index, length), hidden]
        return torch.cat([part.contiguous().view(torch.uint8).flatten() for part in parts])

    def write_prompt(self, index: int, length: int, flat: Tensor) -> Tensor:
        """Store a result of `read_prompt` as prompt number `index`, and return its hidden state."""
        targets = self._of_prompt(index, length)
        sizes = [target.nbytes for target in targets]
        *parts, hidden = flat.split([*sizes, len(flat) - sum(sizes)])
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part.clone().view(target.dtype).view(target.shape))  # a copy is aligned for any dtype
        return hidden.clone().view(self.shape.dtype)

    def add_token(self) -> None:
        """Make room for one more token in every row."""
        if self.length == 0:
            self._select_states(self.slot_index // self.slots_per_prompt)
        if self.length == self.capacity:
            rows, self.capacity = len(self.slots), min(self.max_tokens, max(_GROWTH, 2 * self.length))
            for layer, old in self.responses.items():
                self.responses[layer] = self.shape.zeros(layer, rows, self.capacity)
                self.responses[layer][:, :, :, : self.length] = old[:, :rows]
        self.length += 1

    def _select_states(self, rows: Tensor | list[int]) -> None:
        for layer, tensors in self.states.items():
            self.states[layer] = [tensor[rows] for tensor in tensors]

    def drop(self, finished: Sequence[bool], compact: bool = False) -> list[int]:
        """Remove the finished rows, and return the old index of each row that remains.

        The last live rows move into the holes, so that only those are copied. Dropping a prompt copies all the others,
        so that waits until half of them have no rows left, unless `compact` is set.
        """
        count = len(finished) - sum(finished)
        holes = [row for row in range(count) if finished[row]]
        movers = [row for row in range(count, len(finished)) if not finished[row]]
        if holes:
            target = torch.tensor(holes, device=self.shape.device)
            source = torch.tensor(movers, device=self.shape.device)
            for layer in self.responses.values():
                layer[:, target, :, : self.length] = layer[:, source, :, : self.length]
            if self.length:
                for tensor in itertools.chain(*self.states.values()):
                    tensor[target] = tensor[source]
        moved = dict(zip(holes, movers, strict=True))
        order = [moved.get(row, row) for row in range(count)]

        cells = [divmod(self.slots[row], self.slots_per_prompt) for row in order]  # (prompt, column) in the grid
        in_use = sorted({prompt for prompt, _ in cells})
        if 0 < len(in_use) <= (len(self.from_end) - 1 if compact else len(self.from_end) // 2):
            for layer_index, layer in self.prompts.items():
                self.prompts[layer_index] = layer[:, in_use]
            if not self.length:
                self._select_states(in_use)
            self.from_end = self.from_end[in_use]
            renumbered = {prompt: index for index, prompt in enumerate(in_use)}
            cells = [(renumbered[prompt], column) for prompt, column in cells]
        self._set_slots([prompt * self.slots_per_prompt + column for prompt, column in cells])
        return order

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        """Store each row's new key and value, and attend to its prompt and its response so far.

        `key` and `value` are [rows, key heads, dim]. `query` and the result are [rows, query heads, dim].
        """
        rows, heads, dim = key.shape
        own = self.responses[layer][:, :rows, :, : self.length]
        own[0, :, :, -1], own[1, :, :, -1] = key, value
        grouped = query.reshape(rows, heads, -1, dim)  # [rows, key heads, queries per key head, dim]
        from_own, own_log_sum_exp = _partial_attention(grouped, own[:, :, :, -window:], scale, None)  # 0 takes all
        if 0 < window <= self.length:  # the prompt has left the window
            return from_own.reshape(query.shape)

        unseen = self.from_end < 1
        if window:
            unseen |= self.from_end > window - self.length
        grid = (len(self.from_end), self.slots_per_prompt)
        by_slot = grouped.new_zeros(grid[0] * grid[1], *grouped.shape[1:]).index_copy_(0, self.slot_index, grouped)
        by_prompt = by_slot.unflatten(0, grid).transpose(1, 2).flatten(2, 3)  # [prompts, key heads, queries, dim]
        output, log_sum_exp = _partial_attention(by_prompt, self.prompts[layer], scale, unseen)
        from_prompt, prompt_log_sum_exp = self._by_row(output), self._by_row(log_sum_exp)

        mixed = torch.lerp(from_prompt.float(), from_own.float(), torch.sigmoid(own_log_sum_exp - prompt_log_sum_exp))
        return mixed.to(query.dtype).reshape(query.shape)

    def recur(self, layer: int, inputs: MixerInput) -> Tensor:
        """Move each row's state on by its new token, and return the layer's output [rows, value heads, value dim]."""
        *history, states = (tensor[: len(self.slots)] for tensor in self.states[layer])
        query, key, value = map(convolve_step, inputs.projected[:3], inputs.filters, history)
        return rule_step(inputs.projected._replace(query=query, key=key, value=value), states)

    def _by_row(self, by_prompt: Tensor) -> Tensor:
        """From [prompts, heads, slots_per_prompt x group, width] to [rows, heads, group, width]."""
        by_slot = by_prompt.unflatten(2, (self.slots_per_prompt, -1)).transpose(1, 2).flatten(0, 1)
        return by_slot.index_select(0, self.slot_index)


def _partial_attention(query: Tensor, cache: Tensor, scale: float, unseen: Tensor | None) -> tuple[Tensor, Tensor]:
    """Attention of `query` [batch, heads, queries, dim] over the keys in `cache` [2, batch, heads, keys, dim].

    Returns the output, shaped like `query`, and the log-sum-exp of the scores [batch, heads, queries, 1].
    """
    left, right = query.flatten(0, 1), cache[0].flatten(0, 1).mT
    # Scores in half precision would be too coarse to agree with the learner.
    if query.is_cuda and query.dtype != torch.float32:
        scores = torch.bmm(left, right, out_dtype=torch.float32)
    else:
        scores = torch.bmm(left.float(), right.float())
    scores = scores.unflatten(0, query.shape[:2]).mul_(scale)
    if unseen is not None:
        scores.masked_fill_(unseen, -torch.inf)
    weights = scores.softmax(-1)
    log_sum_exp = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    return weights.to(query.dtype) @ cache[1], log_sum_exp


class PrefillLayout:
    """The `Layout` of a prefill: it runs a pack of prompts, and leaves their keys, values and states in the cache."""

    def __init__(self, cache: SharedPromptCache, first_prompt: int, lengths: list[int], packed: PackLayout) -> None:
        self.cache, self.packed, self.lengths = cache, packed, lengths
        self.prompts = slice(first_prompt, first_prompt + len(lengths))
        # For each token of the pack: its prompt's number in the cache, and its place in that prompt.
        self.prompt = (first_prompt + torch.repeat_interleave(torch.tensor(lengths))).to(cache.shape.device)
        self.place = torch.cat([torch.arange(length) for length in lengths]).to(cache.shape.device)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Mask = CAUSAL
    ) -> Tensor:
        keys, values = self.cache.prompts[layer]
        keys[self.prompt, :, self.place], values[self.prompt, :, self.place] = key, value
        return self.packed.attend(layer, query, key, value, scale, mask)

    def recur(self, layer: int, inputs: MixerInput) -> Tensor:
        assert self.packed.recurrence is not None
        *histories, states = (tensor[self.prompts] for tensor in self.cache.states[layer])
        for history, projected in zip(histories, inputs.projected, strict=False):
            for kept, prompt in zip(history, projected.split(self.lengths), strict=True):
                kept[-len(prompt) :] = prompt[-len(kept) :]  # zeros remain before a prompt shorter than that
        output, states[:] = self.packed.recurrence.run_with_states(inputs)
        return output


class DecodeLayout:
    """The `Layout` of a decoding pass: one token for each live row of several caches, end to end."""

    def __init__(self, caches: list[SharedPromptCache]) -> None:
        self.caches, self.rows = caches, [len(cache.slots) for cache in caches]

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Mask = CAUSAL
    ) -> Tensor:
        parts = zip(self.caches, query.split(self.rows), key.split(self.rows), value.split(self.rows), strict=True)
        return torch.cat([cache.attend(layer, q, k, v, scale, mask.window) for cache, q, k, v in parts])

    def recur(self, layer: int, inputs: MixerInput) -> Tensor:
        parts = zip(self.caches, *(tensor.split(self.rows) for tensor in inputs.projected), strict=True)
        return torch.cat([cache.recur(layer, MixerInput(RuleInput(*part), inputs.filters)) for cache, *part in parts])
