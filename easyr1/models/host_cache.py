"""Results that are dear to compute, kept in host memory. The least recently used go first."""

from collections import OrderedDict
from collections.abc import Hashable

from torch import Tensor


class HostCache:
    def __init__(self, capacity_bytes: float) -> None:
        self.capacity_bytes = capacity_bytes
        self.bytes = 0
        self._entries: OrderedDict[Hashable, tuple[Tensor, int]] = OrderedDict()  # each with its bytes

    def get(self, key: Hashable) -> Tensor | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Hashable, tensor: Tensor) -> None:
        """A GPU's tensor is copied without waiting. Only send it back on the same stream: the host must not read it."""
        # It lands in pinned memory, which torch hands out in powers of two.
        size = 1 << (tensor.nbytes - 1).bit_length() if tensor.is_cuda else tensor.nbytes
        if size > self.capacity_bytes or key in self._entries:
            return
        self._entries[key] = tensor.to("cpu", non_blocking=True, copy=True), size
        self.bytes += size
        while self.bytes > self.capacity_bytes:
            _, (_, freed) = self._entries.popitem(last=False)
            self.bytes -= freed

    def clear(self) -> None:
        self._entries.clear()
        self.bytes = 0
