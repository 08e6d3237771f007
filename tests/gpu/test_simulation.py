"""The simulated device refuses what CUDA refuses or gets wrong. Without that, a pass on it would show nothing."""

import pytest
import torch

from tests.support.simulated_gpu import SIMULATED

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not SIMULATED, reason="tests the simulated device")]
MIXED = "Expected all tensors to be on the same device"


@pytest.fixture
def x():
    return torch.arange(4.0, device="cuda")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(4),
        lambda x: x * torch.tensor([1.0]),
        lambda x: x[:2] @ x.cpu()[:2],
        lambda x: torch.cat([x, torch.zeros_like(x, device="cpu")]),
        lambda x: x.index_select(0, torch.arange(2)),
        lambda x: torch.ones(4)[x.long()],
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.stack([x.sum(), torch.zeros(())]),
        lambda x: torch.nn.Linear(4, 4)(x),
    ],
)
def test_a_tensor_on_the_wrong_device_is_refused(x, mistake):
    with pytest.raises(RuntimeError, match=MIXED):
        mistake(x)


def test_what_cuda_lets_mix(x):
    results = x * torch.tensor(2.0), x[torch.arange(4)] * 2, torch.empty_like(x).copy_(2 * torch.arange(4))
    assert all(each.is_cuda and each.tolist() == [0, 2, 4, 6] for each in results)


def test_the_backward_pass_is_checked_and_its_gradients_go_home(x):
    class Forgetful(torch.autograd.Function):
        forward = staticmethod(lambda ctx, tensor: tensor.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * torch.ones(4))

    weight = torch.ones(4, requires_grad=True)
    (weight.cuda() * x)[1:].sum().backward()
    assert weight.grad.numpy().tolist() == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match=MIXED):
        Forgetful.apply(x.requires_grad_()).sum().backward()


def test_numpy_and_the_hosts_generator_do_not_reach_it(x):
    with pytest.raises(TypeError, match="to numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="generator of another device"):
        x.normal_(generator=torch.Generator())


def test_a_stream_and_the_host_must_wait_for_what_they_read(x):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side), pytest.raises(RuntimeError, match="its stream has not waited"):
        x.sum()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        copy = x.to("cpu", non_blocking=True)
    with pytest.raises(RuntimeError, match="the host has not waited"):
        copy.sum()
    with pytest.raises(RuntimeError, match="without record_stream"):
        x.untyped_storage().resize_(0)
    side.synchronize()
    assert copy.is_pinned() and copy.sum() == 6


def test_freed_memory_is_counted_and_cannot_be_read(x):
    before = torch.cuda.memory_allocated()
    x.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() <= before - 16
    with pytest.raises(RuntimeError, match="illegal memory access"):
        x + 1


@pytest.mark.parametrize(
    "waits", [lambda x: x.sum().item(), lambda x: x.tolist(), lambda x: x[x > 1], lambda x: torch.ones(2).cuda()]
)
def test_a_wait_for_the_device_can_be_forbidden(x, waits):
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            waits(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
