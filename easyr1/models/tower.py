"""Vision features, computed once per distinct medium and cached while the tower is frozen."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from easyr1.messages import PromptError
from easyr1.models.device_ops import to_device
from easyr1.models.host_cache import HostCache
from easyr1.models.packed_model import PackedModel, Span
from easyr1.records import Medium

FROZEN_BATCH_PATCHES = 16384  # the most patches in one pass of a frozen fast tower, unless one span has more


class Tower:
    """Gives the features of spans of media, running a `PackedModel`'s vision tower as seldom as possible."""

    def __init__(self, packed_model: PackedModel, cache: HostCache | None) -> None:
        """Pass a cache only if the tower is frozen: its features then carry no gradient."""
        self.packed_model = packed_model
        self.cache = cache

    def whole(self, medium: Medium) -> Span:
        """The span that covers a whole medium."""
        return Span(medium, 0, self.packed_model.pieces(medium.shape))

    def tokens(self, span: Span) -> int:
        """The number of features that a span gives."""
        return (span.stop - span.start) * self.packed_model.piece_tokens(span.medium.shape)

    def features(self, spans: Sequence[Span], device: torch.device) -> Tensor:
        """The spans' features, end to end: [tokens, feature_width]. A span that repeats is computed once."""
        keys = [span.content for span in spans]
        distinct = dict(zip(keys, spans, strict=True))
        if self.cache is None:
            by_key = dict(zip(distinct, self._encode(list(distinct.values())), strict=True))
        else:
            by_key = self._frozen(list(distinct.values()), self.cache, device)
        return torch.cat([by_key[key] for key in keys])

    @torch.no_grad()
    def _frozen(self, spans: list[Span], cache: HostCache, device: torch.device) -> dict[Any, Tensor]:
        """Each span's features by `Span.content`, from the cache where it has them."""
        cached = {span.content: cache.get(span.content) for span in spans}
        features = {key: to_device(hit, device) for key, hit in cached.items() if hit is not None}
        for batch in self._batches([span for span in spans if span.content not in features]):
            for span, result in zip(batch, self._encode(batch), strict=True):
                features[span.content] = result
                cache.put(span.content, result)
        return features

    def _batches(self, spans: list[Span]) -> list[list[Span]]:
        """Group spans into passes of a frozen tower.

        The fast tower takes several at once, since one small image leaves a GPU idle between launches. Otherwise each
        goes alone, so that not even its rounding depends on which neighbours missed the cache too.
        """
        batches: list[list[Span]] = []
        room = 0
        for span in spans:
            patches = self.tokens(span) * self.packed_model.patches_per_token
            if patches > room:
                batches.append([])
                room = FROZEN_BATCH_PATCHES if self.packed_model.fast_tower else 0
            batches[-1].append(span)
            room -= patches
        return batches

    def _encode(self, spans: list[Span]) -> list[Tensor]:
        """Run the tower once, and return each span's features [tokens, feature_width]."""
        features, counts = self.packed_model.encode(spans), [self.tokens(span) for span in spans]
        if len(features) != sum(counts):
            raise PromptError(
                f"the tower gave {len(features)} features for {sum(counts)} placeholders. The model's config and its "
                "processor disagree about patch sizes",
                digests=frozenset(span.medium.digest for span in spans),
            )
        return list(features.split(counts))
