import json

import pytest
import torch

from easyr1.algorithms.losses import KlController, sampled_kl
from easyr1.config.schema import AlgorithmConfig


@pytest.mark.parametrize(
    ("form", "expected"),
    [("kl", [0.5, -0.5]), ("abs", [0.5, 0.5]), ("mse", [0.125, 0.125]), ("low_var_kl", [0.10653, 0.14872])],
)
def test_worked_values(form, expected):
    values = sampled_kl(form, torch.tensor([-1, -1.5]), torch.tensor([-1.5, -1]))
    assert values.tolist() == pytest.approx(expected, abs=1e-5)


def test_low_var_kl_averages_to_the_true_kl():
    policy, reference = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.2, 0.2, 0.6])
    true = torch.distributions.kl_divergence(*map(torch.distributions.Categorical, (policy, reference)))
    torch.testing.assert_close(policy @ sampled_kl("low_var_kl", policy.log(), reference.log()), true)


def test_low_var_kl_is_bounded_with_a_finite_gradient():
    log_probs = torch.tensor([-200.0, 0.0], requires_grad=True)
    values = sampled_kl("low_var_kl", log_probs, torch.tensor([0.0, -200.0]))
    assert values.tolist() == [10, 10]
    assert torch.autograd.grad(values.sum(), log_probs)[0].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("kind", "kl", "responses", "factor"),
    [
        ("fixed", 0.2, 1000, 1),
        ("adaptive", 0.2, 1000, 1.02),
        ("adaptive", 0.09, 1000, 0.99),
        ("adaptive", 0.0, 1000, 0.98),
        ("adaptive", float("nan"), 1000, 1),
        ("adaptive", 0.0, 10**6, 0.1),
    ],
)
def test_controller(kind, kl, responses, factor):
    controller = KlController(AlgorithmConfig(kl_type=kind, kl_coef=0.5))
    controller.update(kl, responses)
    assert controller.coef == pytest.approx(0.5 * factor)


def test_only_an_adaptive_weight_is_restored():
    first = KlController(AlgorithmConfig(kl_type="adaptive"))
    first.update(0.117, 333)
    for kind, expected in [("adaptive", first.coef), ("fixed", 7.0)]:
        resumed = KlController(AlgorithmConfig(kl_type=kind, kl_coef=7.0))
        resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert resumed.coef == expected
