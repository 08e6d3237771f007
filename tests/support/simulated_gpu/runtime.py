"""What surrounds the simulated card's tensors: `torch.cuda`, NCCL, `torch.compile` and nvidia-smi."""

import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.support.simulated_gpu import ON_PATH
from tests.support.simulated_gpu.card import CARD, Event, Stream

NAME = "Simulated H100"
_ALREADY_REGISTERED = 712


class Cudart:
    cudaError = SimpleNamespace(success=0)

    def cudaHostRegister(self, address, size, flags):
        if address in CARD.registered:
            return _ALREADY_REGISTERED
        CARD.registered.add(address)
        return 0

    def cudaHostUnregister(self, address):
        CARD.registered.remove(address)

    def cudaGetErrorString(self, status):
        return {_ALREADY_REGISTERED: "part or all of the requested memory range is already mapped"}[status]


_Generator = torch.Generator


class _AnyGenerator(type(_Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _Generator)


class Generator(_Generator, metaclass=_AnyGenerator):
    """It draws the CPU's numbers on either side."""

    is_simulated = True

    def __new__(cls, device="cpu"):
        return super().__new__(cls) if torch.device(device).type == "cuda" else _Generator(device)

    def __init__(self, device="cpu"):
        pass


def _reset_peak(device=None):
    CARD.peak = CARD.allocated


def _set_sync_debug_mode(mode):
    CARD.forbids_waiting = mode == "error"


def _answering(value):
    return lambda *args, **kwargs: value


_CUDA = {
    "_lazy_init": _answering(None),
    "is_available": _answering(True),
    "is_initialized": _answering(True),
    "is_current_stream_capturing": _answering(False),
    "device_count": _answering(1),
    "current_device": _answering(0),
    "set_device": _answering(None),
    "device": lambda device: nullcontext(),
    "get_device_name": _answering(NAME),
    "get_device_capability": _answering((9, 0)),
    "get_device_properties": lambda device=None: SimpleNamespace(
        name=NAME, major=9, minor=0, total_memory=CARD.capacity, memory_clock_rate=2_619_000, memory_bus_width=5120
    ),
    "manual_seed_all": _answering(None),  # the device draws from the CPU's generator
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "Stream": Stream,
    "Event": Event,
    "stream": CARD.on_stream,
    "current_stream": lambda device=None: CARD.stream,
    "default_stream": lambda device=None: CARD.default_stream,
    "synchronize": lambda device=None: CARD.wait_for(CARD.queued),
    "set_sync_debug_mode": _set_sync_debug_mode,
    "cudart": Cudart,
    # The allocator caches nothing, so what is reserved is what is allocated.
    "empty_cache": _answering(None),
    "mem_get_info": lambda device=None: (CARD.capacity - CARD.allocated, CARD.capacity),
    "memory_allocated": lambda device=None: CARD.allocated,
    "memory_reserved": lambda device=None: CARD.allocated,
    "max_memory_allocated": lambda device=None: CARD.peak,
    "max_memory_reserved": lambda device=None: CARD.peak,
    "reset_peak_memory_stats": _reset_peak,
}


def install():
    import torch._dynamo  # it reads torch's tables of functions when imported, and must find the real ones

    vars(torch.cuda).update(_CUDA)
    torch.Generator = Generator
    os.environ["PATH"] = f"{ON_PATH}{os.pathsep}{os.environ['PATH']}"
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 4}'  # as nvidia-smi lists. Each process sees one.

    # gloo carries the device's tensors too.
    init_process_group = dist.init_process_group
    dist.init_process_group = lambda backend, *args, **kwargs: init_process_group("gloo", *args, **kwargs)
    dist.ProcessGroupNCCL = dist.ProcessGroupGloo

    # Triton has no card to run on. What would be compiled runs eagerly, and flash-linear-attention is not installed.
    torch.compile = lambda function=None, **options: function or (lambda function: function)
    sys.modules["fla"] = None
