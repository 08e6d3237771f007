"""Running the vision tower as seldom as possible."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from easyr1.messages import RowFault
from easyr1.models.adapter import Adapter, Span
from easyr1.records import Medium


class FeatureCache:
    """A frozen tower's features in host memory. The least recently used go first."""

    def __init__(self, capacity_bytes: float) -> None:
        self.capacity_bytes = capacity_bytes
        self.bytes = 0
        self._entries: OrderedDict[tuple[str, int, int], Tensor] = OrderedDict()

    def get(self, span: Span) -> Tensor | None:
        key = (span.medium.digest, span.start, span.stop)
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, span: Span, features: Tensor) -> None:
        if features.nbytes > self.capacity_bytes:
            return
        self._entries[span.medium.digest, span.start, span.stop] = features.cpu()
        self.bytes += features.nbytes
        while self.bytes > self.capacity_bytes:
            self.bytes -= self._entries.popitem(last=False)[1].nbytes

    def clear(self) -> None:
        self._entries.clear()
        self.bytes = 0


class Tower:
    def __init__(self, adapter: Adapter, cache: FeatureCache | None) -> None:
        """A cache means that the tower is frozen."""
        self.adapter = adapter
        self.cache = cache

    def whole(self, medium: Medium) -> Span:
        return Span(medium, 0, self.adapter.pieces(medium.shape))

    def tokens(self, span: Span) -> int:
        return (span.stop - span.start) * self.adapter.piece_tokens(span.medium.shape)

    def features(self, spans: Sequence[Span], device: torch.device) -> Tensor:
        """[tokens of all the spans, feature_width]. A span that repeats is computed once."""
        keys = [(span.medium.digest, span.start, span.stop) for span in spans]
        distinct = dict(zip(keys, spans, strict=True))
        if self.cache is None:
            results = self._encode(list(distinct.values()))
        else:
            results = [self._frozen(span, self.cache).to(device) for span in distinct.values()]
        by_key = dict(zip(distinct, results, strict=True))
        return torch.cat([by_key[key] for key in keys])

    @torch.no_grad()
    def _frozen(self, span: Span, cache: FeatureCache) -> Tensor:
        # Alone in its pass, so that the result does not depend on which neighbours missed the cache too.
        if (features := cache.get(span)) is None:
            [features] = self._encode([span])
            cache.put(span, features)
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
