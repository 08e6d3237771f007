"""Recurrent layers on a pack, against the rule's definition, one token at a time."""

import sys

import pytest
import torch
from torch.nn.functional import conv1d, pad, silu

from easyr1.learner import fast_paths
from easyr1.models import delta_rule
from easyr1.models.attention import Segment
from easyr1.models.delta_rule import FLA, IN_TORCH, RuleInput
from easyr1.models.layer_shapes import StateShape
from easyr1.models.recurrence import MixerInput, Recurrence
from tests.support.prompts import CPU, learner_for

WIDTH = 4
SHAPE = StateShape(key_heads=1, value_heads=2, key_dim=8, value_dim=6, convolution=WIDTH)
# Prompts that end inside a chunk, at its end, and within the convolution's width. One has no response.
SEGMENTS = [Segment(70), Segment(1, 0), Segment(65, 0), Segment(64), Segment(2), Segment(5, 4), Segment(3, 4)]


def by_definition(inputs, filters):
    """One whole sequence."""

    def convolved(states, weights):
        channels = pad(states.flatten(1).T, (WIDTH - 1, 0))
        return silu(conv1d(channels, weights.flatten(1).T[:, None], groups=len(channels))).T.view(states.shape)

    query, key, value = map(convolved, inputs[:3], filters)
    query, key = ((each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt())[:, 0] for each in (query, key))
    state, outputs = torch.zeros(2, 8, 6), []
    for q, k, v, log_decay, beta in zip(query, key, value, *inputs[3:], strict=True):
        state = state * log_decay.exp()[:, None, None]
        state = state + k[:, None] * (beta[:, None] * (v - k @ state))[:, None]
        outputs.append(q @ state / 8**0.5)
    return torch.stack(outputs)


@pytest.mark.parametrize("fastest_decay", [0.01, 20.0])
def test_a_response_continues_its_prompt_and_nothing_else(fastest_decay):
    torch.manual_seed(0)
    rows = torch.arange(sum(segment.length for segment in SEGMENTS)).split([segment.length for segment in SEGMENTS])
    tokens, sizes = int(rows[-1][-1]) + 1, [(1, 8), (1, 8), (2, 6)]
    inputs = [*(torch.randn(tokens, *size) for size in sizes), -fastest_decay * torch.rand(tokens, 2)]
    inputs, filters = [*inputs, torch.rand(tokens, 2)], [torch.randn(WIDTH, *size) for size in sizes]
    leaves = [tensor.requires_grad_() for tensor in (*inputs, *filters)]
    ours = Recurrence.of(SEGMENTS, WIDTH, IN_TORCH, CPU).run(MixerInput(RuleInput(*inputs), tuple(filters)))
    expected = []
    for own, (length, prompt) in zip(rows, SEGMENTS, strict=True):
        whole = own if prompt is None else torch.cat([rows[prompt], own])
        expected.append(by_definition([tensor[whole] for tensor in inputs], filters)[-length:])
    upstream = torch.randn(ours.shape)
    results = [(each, *torch.autograd.grad(each, leaves, upstream)) for each in (ours, torch.cat(expected))]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def forgets_the_prompt(inputs, runs, initial):
    return delta_rule.rule_in_torch(inputs, runs, None)


def no_gradient_for_the_prompt(inputs, runs, initial):
    return delta_rule.rule_in_torch(inputs, runs, initial if initial is None else initial.detach())


@pytest.mark.parametrize(
    ("kernel", "warning"),
    [
        (delta_rule.rule_in_torch, None),
        (forgets_the_prompt, "differ from"),
        (no_gradient_for_the_prompt, "differ from"),
        (delta_rule.rule_in_fla, "easyr1[fla]"),
    ],
)
def test_a_kernel_that_is_wrong_or_missing_gives_way_to_torchs(tiny_model, monkeypatch, caplog, kernel, warning):
    monkeypatch.setitem(sys.modules, "fla", None)
    monkeypatch.setitem(delta_rule.RULES, FLA, kernel)
    monkeypatch.setattr(fast_paths, "fla_suits", lambda *_: True)
    assert learner_for(tiny_model("qwen3_5_text")).fast_paths.kernels.delta_rule == (IN_TORCH if warning else FLA)
    assert warning in caplog.text if warning else not caplog.text
