"""PPO's and WebRL's formulas, against values worked by hand."""

import numpy as np
import pytest
import torch

from easyr1.algorithms.losses import LossInputs
from easyr1.algorithms.values import clipped_value_loss, explained_variance, gae, whitened
from easyr1.algorithms.webrl import regression_loss, step_advantages, worth_replaying


def test_gae():
    raw = gae(np.array([0.0, 0, 1]), np.array([0.5, 0.2, 0.6]), gamma=0.9, lam=0.8)
    assert raw == pytest.approx([0.13216, 0.628, 0.4])
    assert np.concatenate(whitened([raw[:1], raw[1:]])) == pytest.approx([-1.0257, 0.9722, 0.0535], abs=1e-4)


def test_the_value_loss_takes_the_worse_of_the_free_and_the_clipped_value():
    result = clipped_value_loss(torch.tensor([1.0, 1.0]), torch.zeros(2), torch.tensor([1.0, -1.0]), clip=0.5)
    assert result.loss.tolist() == [0.125, 2.0] and result.metrics["vf_clipfrac"].tolist() == [1, 0]


def test_explained_variance():
    assert explained_variance(np.array([0.25, 0.75]), np.array([0.0, 1.0])) == pytest.approx(0.75, abs=1e-4)


def test_webrls_advantages():
    values = np.array([0.4, 0.6, 0.7])
    assert step_advantages(values, 1, 0.5) == pytest.approx([0.4, 0.25, 0.3])
    assert step_advantages(values, 0, 0.5) == pytest.approx([-0.1, -0.25, -0.7])


def test_webrls_loss_covers_the_whole_action():
    lengths = torch.tensor([2, 1, 4])
    action = torch.repeat_interleave(lengths)
    log_ratios, advantages = torch.tensor([0.2, 0.5, -0.2]) / lengths, torch.tensor([0.4, 0.25, 0.3])
    inputs = LossInputs(log_ratios[action] - 1, -torch.ones(7), advantages[action], action, lengths)
    assert (regression_loss(inputs, beta=0.5).loss / lengths[action]).sum() / 3 == pytest.approx(0.08333, abs=1e-5)


def test_the_replay_filter():
    assert [worth_replaying(np.full(3, mean), 0.5, 0.95) for mean in (-0.01, -0.3, -0.8)] == [False, True, False]
