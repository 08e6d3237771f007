"""What Python sees of a simulated tensor: its device, how it moves, and what cannot be done with it."""

from functools import wraps

import torch
from torch import Tensor, UntypedStorage
from torch._C import TensorBase
from torch.utils._device import _device_constructors

from tests.support.simulated_gpu.card import CUDA, Block, DeviceBlock, block_of, on_device, storage_of
from tests.support.simulated_gpu.dispatch import landing_on

CPU = torch.device("cpu")
_FACTORIES = ["empty", "zeros", "ones", "full", "rand", "randn", "randint"]
_LIKE = [f"{name}_like" for name in _FACTORIES]
_FACTORIES += ["arange", "eye", "linspace", "randperm", "empty_strided", "scalar_tensor"]


class _Transfer(torch.autograd.Function):
    """A copy to the other side. Its gradient goes back."""

    @staticmethod
    def forward(ctx, tensor, device, options):
        ctx.source = tensor.device
        with landing_on(device.type):
            return TensorBase.to(tensor, **options | {"copy": True})

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.source), None, None


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor):
        device = args[0].device
    if device is None or device.type == "meta" or tensor.is_meta:
        return TensorBase.to(tensor, *args, copy=copy, **kwargs)
    options = {"dtype": dtype, "non_blocking": non_blocking, "memory_format": memory_format, "copy": copy}
    if device.type == tensor.device.type:
        return TensorBase.to(tensor, **options)
    return _Transfer.apply(tensor, device, options)


def _read_on_host(tensor, what):
    if block := block_of(tensor):
        block.use(None, False, what)
    return tensor


def _numpy(tensor, force=False):
    if tensor.is_cuda and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return TensorBase.numpy(_read_on_host(tensor.cpu(), "numpy()"), force=force)


def _pin_memory(tensor):
    if tensor.is_cuda:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    if tensor.is_pinned():
        return tensor
    pinned = tensor.clone()
    storage_of(pinned).block = Block()
    return pinned


def _resize(storage, size):
    if type(block := getattr(storage, "block", None)) is DeviceBlock:
        block.resize(size)
    return torch._C.StorageBase.resize_(storage, size)


def _placing(factory, default):
    """Tell the dispatcher that this call's device is the caller's own choice."""

    @wraps(factory)
    def make(*args, **kwargs):
        device = kwargs.get("device")
        with landing_on(default if device is None else torch.device(device).type):
            return factory(*args, **kwargs)

    return make


def _numbering(factory):
    """For a "cuda" without a number, torch would ask the driver which one is current."""

    @wraps(factory)
    def make(*args, device=None, **kwargs):
        is_cuda = device is not None and torch.device(device).type == "cuda"
        return factory(*args, device=CUDA if is_cuda else device, **kwargs)

    return make


def _make_wrapper_subclass(*args, device=None, **kwargs):
    return TensorBase._make_wrapper_subclass(*args, device=CPU if device == CUDA else device, **kwargs)


def install():
    _device_constructors()  # `with torch.device(...)` caches the factories that it knows, which must be torch's own
    torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor(..., device="cuda")` goes around the dispatcher
    for name in _FACTORIES + _LIKE:
        setattr(torch, name, _placing(getattr(torch, name), None if name in _LIKE else "cpu"))
    torch.tensor, torch.as_tensor = _numbering(torch.tensor), _numbering(torch.as_tensor)
    for name in ("new_empty", "new_zeros", "new_ones", "new_full"):
        setattr(Tensor, name, _placing(getattr(TensorBase, name), None))
    Tensor.new_tensor = lambda like, data, **options: torch.tensor(
        data, **{"dtype": like.dtype, "device": like.device} | options
    )

    Tensor.device = property(lambda tensor: CUDA if on_device(tensor) else TensorBase.device.__get__(tensor))
    Tensor.is_cuda = property(on_device)
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.to = _to
    Tensor.type_as = lambda tensor, other: tensor.to(other)
    Tensor.cpu = lambda tensor: tensor.to(CPU)
    Tensor.cuda = lambda tensor, device=None, non_blocking=False: tensor.to(CUDA, non_blocking=non_blocking)
    Tensor.numpy = _numpy
    Tensor.tolist = lambda tensor: TensorBase.tolist(_read_on_host(tensor.cpu(), "tolist()"))
    Tensor.pin_memory = _pin_memory
    Tensor.is_pinned = lambda tensor: type(block_of(tensor)) is Block
    Tensor.record_stream = lambda tensor, stream: block_of(tensor).recorded.add(stream)
    Tensor._make_wrapper_subclass = staticmethod(_make_wrapper_subclass)
    UntypedStorage.resize_ = _resize
