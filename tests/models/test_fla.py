"""flash-linear-attention's own Triton kernels behind `Recurrence`, run on the CPU by Triton's interpreter."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.nn.functional import conv1d, normalize, pad, silu

from easyr1.models import recurrence
from easyr1.models.attention import Segment
from easyr1.models.delta_rule import FLA, RuleInput
from easyr1.models.device_ops import CPU

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs fla-core")]

WIDTH = 4
# Key and value dims differ, or a transposed state would fit. Each of two key heads serves two value heads.
SIZES = [(2, 16), (2, 16), (4, 32)]
# A prompt and a response that cross a chunk of 64, a response of one token, and a prompt with none.
SEGMENTS = [Segment(70), Segment(1, 0), Segment(66, 0), Segment(9), Segment(2), Segment(5, 4)]


def by_definition(query, key, value, log_decay, beta, *filters):
    """One whole sequence, a token at a time, in float64. Returns its output, and its final state."""

    def convolved(states, weights):
        channels = pad(states.flatten(1).T, (WIDTH - 1, 0))
        return silu(conv1d(channels, weights.flatten(1).T[:, None], groups=len(channels))).T.view(states.shape)

    query, key, value = map(convolved, (query, key, value), filters)
    query, key = (normalize(each, dim=2).repeat_interleave(2, dim=1) for each in (query, key))
    state, outputs = value.new_zeros(4, 16, 32), []
    for q, k, v, decay, rate in zip(query, key, value, log_decay.exp(), beta, strict=True):
        state = state * decay[:, None, None]
        state = state + torch.einsum("hk,hv->hkv", k, rate[:, None] * (v - torch.einsum("hk,hkv->hv", k, state)))
        outputs.append(torch.einsum("hk,hkv->hv", q, state) / 16**0.5)
    return torch.stack(outputs), state


def prepare_the_interpreter():
    import triton.language as tl
    from fla.ops.common import chunk_delta_h
    from triton.runtime.autotuner import Autotuner

    Autotuner._bench = lambda *_, **__: [0.0] * 3  # timing needs a GPU, so the first config wins
    # Compiled, a loop's counter is a Triton integer with `.to`. Interpreted, it would be Python's.
    chunk_delta_h.range = lambda *limits: (tl.full((), each, tl.int32) for each in range(*limits))


def in_fla(leaves, upstream, as_one_op):
    """The output, the prompts' final states and the gradients. `as_one_op` is how a compiled layer calls the rule."""
    prepare_the_interpreter()
    leaves = [each.requires_grad_() for each in leaves]
    layer = recurrence.Recurrence.of(SEGMENTS, WIDTH, FLA, CPU)
    inputs = recurrence.MixerInput(RuleInput(*leaves[:5]), tuple(leaves[5:]))
    if as_one_op:
        output, states = torch.ops.easyr1.delta_rule(*layer._convolved(inputs), layer.segments, FLA), None
    else:
        output, states = layer.run_with_states(inputs)
    gradients = torch.autograd.grad(output, leaves, upstream)
    return output.detach(), None if as_one_op else states.detach(), gradients


@pytest.fixture(scope="module")
def interpreter():
    """Triton reads the variable when a kernel is defined, and so it needs a new process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            yield process


@pytest.mark.parametrize(
    ("dtype", "as_one_op"),
    [
        (torch.float32, False),
        pytest.param(torch.float32, True, marks=pytest.mark.extra),
        pytest.param(torch.float16, False, marks=pytest.mark.extra),  # the interpreter cannot compute in bf16
    ],
)
def test_a_response_continues_its_prompts_state(interpreter, dtype, as_one_op):
    torch.manual_seed(0)
    lengths = [segment.length for segment in SEGMENTS]
    rows, tokens = torch.arange(sum(lengths)).split(lengths), sum(lengths)
    leaves = [torch.randn(tokens, *size).to(dtype) for size in SIZES]
    leaves += [-0.02 * torch.rand(tokens, 4), torch.rand(tokens, 4).to(dtype)]  # slow decay, so a lost state shows
    leaves += [torch.randn(WIDTH, *size).to(dtype) for size in SIZES]
    upstream = torch.randn(tokens, *SIZES[2]).to(dtype)
    output, states, gradients = interpreter.submit(in_fla, leaves, upstream, as_one_op).result()

    leaves, outputs, finals = [each.double().requires_grad_() for each in leaves], [], []
    for own, (length, prompt) in zip(rows, SEGMENTS, strict=True):
        whole = own if prompt is None else torch.cat([rows[prompt], own])
        of_whole, final = by_definition(*(each[whole] for each in leaves[:5]), *leaves[5:])
        outputs.append(of_whole[-length:])
        finals += [final] if prompt is None else []
    expected = torch.cat(outputs)
    pairs = [(output, expected), *zip(gradients, torch.autograd.grad(expected, leaves, upstream.double()), strict=True)]
    pairs += [] if as_one_op else [(states, torch.stack(finals))]
    errors = [float((ours - true.detach()).norm() / true.detach().norm()) for ours, true in pairs]
    assert max(errors) < (1e-5 if dtype == torch.float32 else 3e-3), errors
