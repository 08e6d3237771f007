"""Running the vision tower as seldom as possible."""

from collections.abc import Sequence

import torch
from torch import Tensor

from easyr1.messages import RowFault
from easyr1.models.adapter import Adapter, Span
from easyr1.models.host_cache import HostCache
from easyr1.records import Medium


class Tower:
    def __init__(self, adapter: Adapter, cache: HostCache | None) -> None:
        """A cache means that the tower is frozen."""
        self.adapter = adapter
        self.cache = cache

    def whole(self, medium: Medium) -> Span:
        return Span(medium, 0, self.adapter.pieces(medium.shape))

    def tokens(self, span: Span) -> int:
        return (span.stop - span.start) * self.adapter.piece_tokens(span.medium.shape)

    def features(self, spans: Sequence[Span], device: torch.device) -> Tensor:
        """[tokens of all the spans, feature_width]. A span that repeats is computed once."""
        keys = [span.content for span in spans]
        distinct = dict(zip(keys, spans, strict=True))
        if self.cache is None:
            results = self._encode(list(distinct.values()))
        else:
            results = [self._frozen(span, self.cache).to(device) for span in distinct.values()]
        by_key = dict(zip(distinct, results, strict=True))
        return torch.cat([by_key[key] for key in keys])

    @torch.no_grad()
    def _frozen(self, span: Span, cache: HostCache) -> Tensor:
        # Alone in its pass, so that the result does not depend on which neighbours missed the cache too.
        if (features := cache.get(span.content)) is None:
            [features] = self._encode([span])
            cache.put(span.content, features)
        return features

    def _encode(self, spans: list[Span]) -> list[Tensor]:
        features, counts = self.adapter.encode(spans), [self.tokens(span) for span in spans]
        if len(features) != sum(counts):
            raise RowFault(
                f"the tower gave {len(features)} features for {sum(counts)} placeholders. The model's config and its "
                "processor disagree about patch sizes",
                digests=frozenset(span.medium.digest for span in spans),
            )
        return list(features.split(counts))
