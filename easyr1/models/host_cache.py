"""Results that are dear to compute, kept in host memory. The least recently used go first."""

from collections import OrderedDict
from collections.abc import Hashable

from torch import Tensor


class HostCache:
    def __init__(self, capacity_bytes: float) -> None:
        self.capacity_bytes = capacity_bytes
        self.bytes = 0
        self._entries: OrderedDict[Hashable, Tensor] = OrderedDict()

    def get(self, key: Hashable) -> Tensor | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Hashable, tensor: Tensor) -> None:
        if tensor.nbytes > self.capacity_bytes or key in self._entries:
            return
        self._entries[key] = tensor.cpu()
        self.bytes += tensor.nbytes
        while self.bytes > self.capacity_bytes:
            self.bytes -= self._entries.popitem(last=False)[1].nbytes

    def clear(self) -> None:
        self._entries.clear()
        self.bytes = 0
