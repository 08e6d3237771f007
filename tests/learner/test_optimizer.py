import pytest
import torch

from easyr1.config.schema import OptimConfig
from easyr1.learner.optimizer import Optimizer


def descend(strategy, dtype, gradients, lr):
    """Ours and torch's fp32 AdamW, from the same weights and gradients."""
    start = torch.linspace(0.5, 1, gradients.shape[1]).bfloat16()
    ours, theirs = torch.nn.Parameter(start.to(dtype, copy=True)), torch.nn.Parameter(start.float())
    optimizer = Optimizer({"w": ours}, OptimConfig(strategy=strategy))
    reference = torch.optim.AdamW([theirs], lr=lr, weight_decay=0.01)
    for gradient in gradients:
        ours.grad, theirs.grad = gradient.to(dtype, copy=True), gradient.clone()
        norm = optimizer.clip(1.0, 1.0, ours.device)
        assert norm == pytest.approx(float(torch.nn.utils.clip_grad_norm_([theirs], 1.0)), rel=1e-2)
        optimizer.step(lr)
        reference.step()
    return ours.detach().float() - start, theirs.detach() - start, optimizer.state["w"], reference.state[theirs]


def noisy_gradients(steps):
    return 0.5 + torch.randn(steps, 256, generator=torch.Generator().manual_seed(0))


def test_adamw_equals_torch():
    ours, theirs, *_ = descend("adamw", torch.float32, noisy_gradients(20), 1e-2)
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bf16_state_keeps_updates_far_below_the_weights_resolution(dtype):
    ours, theirs, state, _ = descend("adamw_bf16", dtype, noisy_gradients(400), 2e-4)
    assert state["exp_avg"].dtype == state["exp_avg_sq"].dtype == torch.bfloat16
    assert ours.mean().item() == pytest.approx(theirs.mean().item(), rel=0.02)


def test_the_bf16_second_moment_decays():
    gradients = torch.cat([noisy_gradients(5), torch.zeros(500, 256)])
    *_, ours, theirs = descend("adamw_bf16", torch.float32, gradients, 1e-4)
    assert ours["exp_avg_sq"].float().mean().item() == pytest.approx(theirs["exp_avg_sq"].mean().item(), rel=0.03)
