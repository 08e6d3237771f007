"""The simulated card: its memory, and the order of the work on its streams.

Each stream counts its operators. A `Clock` says how many of each stream's are known to be over, and waiting merges
clocks. Two uses of one storage race if either writes, and the first is not known to be over when the second is queued.
"""

from collections import Counter
from contextlib import contextmanager

import torch

CUDA = torch.device("cuda", 0)
Clock = Counter  # by stream. `|` takes the later of each.


class Stream:
    device, device_type, device_index, stream_id = CUDA, 1, 0, 0

    def __init__(self, device=None, priority=0):
        self.clock = Clock()

    def wait_stream(self, other):
        self.clock |= other.clock

    def wait_event(self, event):
        self.clock |= event.clock

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        CARD.wait_for(self.clock)


class Event:
    def __init__(self, **options):
        self.clock = Clock()

    def record(self, stream=None):
        self.clock = (stream or CARD.stream).clock.copy()

    def wait(self, stream=None):
        (stream or CARD.stream).wait_event(self)

    def synchronize(self):
        CARD.wait_for(self.clock)


class Block:
    """Memory that streams can reach. It is an attribute of its storage, and so lives as long."""

    def __init__(self):
        self.writes, self.reads = Clock(), Clock()

    def use(self, stream, writes, what):
        """`stream` is None for the host."""
        for earlier in (self.writes, self.reads) if writes else (self.writes,):
            if any(not CARD.is_over(other, time, stream) for other, time in earlier.items()):
                who = "the host" if stream is None else "its stream"
                raise RuntimeError(f"Race: {what} uses memory that a stream may still use, and {who} has not waited.")
        if stream is not None:
            (self.writes if writes else self.reads)[stream] = stream.clock[stream]


class DeviceBlock(Block):
    size = 0

    def __init__(self, size):
        self.resize(size)

    def resize(self, size):
        if size - self.size > CARD.capacity - CARD.allocated:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / 2**30:.2f} GiB.")
        if self.size:  # the allocator hands it out again at once, to the stream that it was made on
            for stream, time in (self.writes | self.reads).items():
                if stream not in self.recorded and not CARD.is_over(stream, time, self.owner):
                    raise RuntimeError("Race: memory is freed while another stream may use it, without record_stream.")
        CARD.allocated += size - self.size
        CARD.peak = max(CARD.peak, CARD.allocated)
        self.size, self.owner, self.recorded = size, CARD.stream, set()
        super().__init__()

    def __del__(self):
        CARD.allocated -= self.size


class Card:
    def __init__(self):
        self.capacity, self.allocated, self.peak = 80 * 2**30, 0, 0
        self.stream = self.default_stream = Stream()
        self.queued, self.seen_by_host = Clock(), Clock()
        self.forbids_waiting = False
        self.registered = set()  # the addresses that cudaHostRegister has pinned
        self.operators = Counter()  # how often each has run here

    def launch(self, operator):
        self.operators[operator] += 1
        self.queued[self.stream] = self.stream.clock[self.stream] = self.queued[self.stream] + 1

    def is_over(self, stream, time, observer):
        return (observer is not None and observer.clock[stream] >= time) or self.seen_by_host[stream] >= time

    def wait_for(self, clock):
        if self.forbids_waiting:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.seen_by_host |= clock

    @contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream or self.stream
        try:
            yield
        finally:
            self.stream = before


CARD = Card()


def storage_of(tensor):
    """The storage that holds a tensor's values, inside DTensor and the like. None if it has no values."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def on_device(tensor):
    return type(getattr(storage_of(tensor), "block", None)) is DeviceBlock


def block_of(tensor):
    """None for pageable host memory."""
    storage = storage_of(tensor)
    if CARD.registered and not hasattr(storage, "block") and storage.data_ptr() in CARD.registered:
        storage.block = Block()
    return getattr(storage, "block", None)
