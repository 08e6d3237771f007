"""Every operator passes through here: it is refused where CUDA would refuse it, and its results are given a place."""

import threading
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.simulated_gpu.card import CARD, Block, DeviceBlock, block_of
from tests.support.simulated_gpu.kernels import CUDA_ONLY

_PLAIN = (Tensor, torch.nn.Parameter)
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # they copy the host's indices over, and wait
_TAKE_HOST_SCALARS = {"fill_", "masked_fill", "masked_fill_", "index_fill", "index_fill_", "where", *_INDEXING}
_READ_NO_VALUES = {"set_", "detach_", "is_same_size", "_has_compatible_shallow_copy_type"}
_WAIT = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}
_WAIT |= {"unique_consecutive", "_linalg_check_errors"}
_thread = threading.local()


@contextmanager
def landing_on(device_type):
    """Where the caller wants the results. C++ names the CPU for both sides, so an operator's `device` cannot say."""
    before, _thread.landing = getattr(_thread, "landing", None), device_type
    try:
        yield
    finally:
        _thread.landing = before


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


@cache
def _describe(operator):
    """Its name, whether it reads its inputs' values, and the position and name of each argument that it writes."""
    name, arguments = operator._schema.name.partition("::")[2], enumerate(operator._schema.arguments)
    only_shapes = name in _READ_NO_VALUES or name.startswith("new_") or name.endswith("_like")
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags or name == "_unsafe_view"
    written = [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]
    return name, not only_shapes and not is_view, written


def _waits(name, args, kwargs):
    """Whether the host needs a result from the device to go on."""
    if name in _INDEXING:
        indices = list(_tensors(args[1]))
        fills_a_mask = name != "index" and len(indices) == 1 and args[2].numel() == 1
        return any(each.is_cpu or (each.dtype == torch.bool and not fills_a_mask) for each in indices)
    return name in _WAIT or (name == "repeat_interleave" and kwargs.get("output_size") is None)


def _require_one_device(operator, name, args, kwargs, on_host, written):
    takes_scalars = torch.Tag.pointwise in operator.tags or name in _TAKE_HOST_SCALARS
    indices = list(_tensors(args[1])) if name in _INDEXING else []
    for tensor in on_host:
        is_scalar = takes_scalars and not tensor.ndim and id(tensor) not in written
        if not is_scalar and not any(tensor is each for each in indices):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found cuda:0 and cpu: {operator} has a "
                f"{tensor.dtype} tensor of shape {list(tensor.shape)} on the host."
            )


class Checks(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):  # nothing is compiled, and torch's wrapper for that costs time in every operator
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is working out shapes
            return operator(*args, **kwargs)
        if any(kind not in _PLAIN for kind in types):  # DTensor comes back with its shards
            return NotImplemented
        if own := OPDEFS.get(operator._schema.name):  # the project's custom ops mix devices, so look inside them
            with torch.overrides.enable_reentrant_dispatch(), torch._C._AutoDispatchBelowAutograd(), self:
                return own._init_fn(*args, **kwargs)
        name, reads_values, writes = _describe(operator)
        inputs = [(tensor, block_of(tensor)) for tensor in _tensors((*args, *kwargs.values()))]
        from_device = any(type(block) is DeviceBlock for _, block in inputs)

        landing = getattr(_thread, "landing", None)
        if kwargs.get("device") is not None and kwargs["device"].type == "cuda":
            landing, kwargs["device"] = "cuda", torch.device("cpu")
        to_device = landing == "cuda" if landing else from_device
        pinned = kwargs.pop("pin_memory", False)
        if (generator := kwargs.get("generator")) is not None and to_device != hasattr(generator, "is_simulated"):
            raise RuntimeError(f"{operator} has a generator of another device than its tensors.")

        placed = [(tensor, block) for tensor, block in inputs if not hasattr(tensor.untyped_storage(), "is_unplaced")]
        if from_device or to_device:
            CARD.launch(name)
        if reads_values and inputs:
            values = [args[place] if place < len(args) else kwargs.get(key) for place, key in writes]
            written = {id(tensor): tensor for tensor in _tensors(values)}
            on_host = [tensor for tensor, block in placed if type(block) is not DeviceBlock]
            is_transfer = from_device and on_host if name == "copy_" else from_device != to_device
            if from_device and on_host and name != "copy_":
                _require_one_device(operator, name, args, kwargs, on_host, written)
            for tensor, block in inputs:
                if tensor.numel() and not tensor.untyped_storage().nbytes():
                    raise RuntimeError(f"An illegal memory access: {operator} uses a tensor whose storage was freed.")
                if block:
                    block.use(CARD.stream if from_device or to_device else None, id(tensor) in written, operator)
            if is_transfer:
                non_blocking = kwargs.get("non_blocking") or (name == "copy_" and len(args) > 2 and args[2])
                pinned = pinned or (non_blocking and not to_device)
                to_pageable = name == "copy_" and block_of(args[0]) is None
                if not non_blocking or to_pageable:
                    CARD.stream.synchronize()
            elif from_device and _waits(name, args, kwargs):
                CARD.stream.synchronize()

        kernel = CUDA_ONLY.get(operator, operator) if from_device else operator
        result = kernel(*args, **kwargs)

        # C++ makes tensors "on the same device as that one", which reads as the CPU. They join the side that they meet.
        unplaced = not landing and not placed and name != "lift_fresh"
        old = {id(tensor.untyped_storage()) for tensor, _ in (placed if reads_values else inputs)}
        for tensor in _tensors([result]):
            if type(tensor) in _PLAIN and not tensor.is_meta and id(storage := tensor.untyped_storage()) not in old:
                _place(storage, to_device, pinned, unplaced, written=reads_values and (from_device or to_device))
        return result


def _place(storage, to_device, pinned, unplaced, written):
    if hasattr(storage, "block"):
        return
    vars(storage).pop("is_unplaced", None)
    if to_device or pinned:
        storage.block = DeviceBlock(storage.nbytes()) if to_device else Block()
        if written:
            storage.block.use(CARD.stream, True, "a new tensor")
    elif unplaced:
        storage.is_unplaced = True


CHECKS = Checks()
