"""The CUDA kernels against their definitions."""

import pytest
import torch

from easyr1.learner.fast_paths import check_delta_rule, check_kernel
from easyr1.models import attention, kernels
from easyr1.models.delta_rule import FLA, IN_TORCH, RuleInput
from easyr1.models.head import ChunkedHead, Distribution, HeadInput, score_logits
from easyr1.models.layer_shapes import StateShape
from easyr1.models.recurrence import MixerInput, Recurrence
from tests.support.simulated_gpu import SIMULATED, sized
from tests.support.timing import beside_plain

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
RESPONSE, VOCABULARY = sized(1000, 10), sized(150_000, 1500)


@pytest.mark.parametrize(("head_dim", "causal"), [(32, True), (64, True), (128, True), (72, False), (80, False)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_torch_varlen_attention(dtype, head_dim, causal):
    assert kernels.built_in_kernel(CUDA, dtype) == kernels.TORCH
    check_kernel(kernels.TORCH, CUDA, dtype, head_dim, causal)


@pytest.mark.parametrize("kernel", kernels.KERNELS)
def test_an_attention_kernel(kernel, record_property):
    """Timed on a prompt of 16,000 tokens with 8 responses of 1,000, beside SDPA."""
    if kernel not in kernels.suitable_kernels(CUDA, torch.bfloat16):
        pytest.skip("not installed, or not made for this card")
    check_kernel(kernel, CUDA, torch.bfloat16, 128, causal=True)
    check_kernel(kernel, CUDA, torch.bfloat16, 128, causal=True, window=11)
    check_kernel(kernel, CUDA, torch.bfloat16, 80, causal=False)
    segments = [attention.Segment(16 * RESPONSE), *[attention.Segment(RESPONSE, 0)] * 8]
    qkv = [torch.randn(24 * RESPONSE, heads, 128, device=CUDA).bfloat16().requires_grad_() for heads in (8, 2, 2)]

    def passes(name):
        layout = attention.packed_attention(segments, name, CUDA)
        return lambda: layout.attend(0, *qkv, 0.1).sum().backward()

    record_property("figure", beside_plain(passes(kernel), passes(kernels.SDPA)))


def test_flash_linear_attention(record_property):
    """Timed on a prompt of 4,000 tokens with 8 responses of 1,000, beside torch's kernel, at Qwen3.5-9B's sizes."""
    pytest.importorskip("fla")
    check_delta_rule(FLA, CUDA, torch.bfloat16, StateShape(16, 32, 128, 128, 4))
    segments = [attention.Segment(4000), *[attention.Segment(1000, 0)] * 8]
    qkv = [torch.randn(12000, heads, 128, device=CUDA).bfloat16().requires_grad_() for heads in (16, 16, 32)]
    decay, beta = torch.rand(2, 12000, 32, device=CUDA)
    inputs = MixerInput(RuleInput(*qkv, -decay, beta.bfloat16()), tuple(each[:4].detach() for each in qkv))

    def passes(name):
        recurrence = Recurrence.of(segments, 4, name, CUDA)
        return lambda: recurrence.run(inputs).sum().backward()

    record_property("figure", beside_plain(passes(FLA), passes(IN_TORCH)))


@pytest.mark.parametrize("causal", [False, True])
def test_sdpa_attention_in_fp32(causal):
    assert kernels.built_in_kernel(CUDA, torch.float32) == kernels.SDPA
    check_kernel(kernels.SDPA, CUDA, torch.float32, 64, causal)


def head_inputs(tokens):
    generator = torch.Generator(CUDA).manual_seed(0)
    hidden, weight = (torch.randn(rows, 256, generator=generator, device=CUDA) / 3 for rows in (tokens, VOCABULARY))
    targets = torch.randint(10, VOCABULARY, (tokens,), generator=generator, device=CUDA)
    return hidden.bfloat16().requires_grad_(), weight.bfloat16().requires_grad_(), targets


@pytest.mark.parametrize("compiled", [False, True])
def test_the_chunked_head(compiled):
    hidden, weight, targets = head_inputs(4 * RESPONSE)
    distribution = Distribution(0.8, torch.arange(5, device=CUDA))
    ours = ChunkedHead(distribution, entropy_gradient=True, compile=compiled)(HeadInput(hidden, weight), targets)
    plain = score_logits(hidden @ weight.T, targets, distribution, None)
    torch.testing.assert_close(ours, plain, atol=1e-3, rtol=0)
    for one, other in zip(*(torch.autograd.grad(each.sum(), (hidden, weight)) for each in (ours, plain)), strict=True):
        assert (one - other).float().norm() < 1e-2 * other.float().norm()


@pytest.mark.skipif(SIMULATED, reason="needs a real vocabulary")
def test_the_heads_memory_does_not_grow_with_the_tokens(record_property):
    peaks = []
    for tokens in (4000, 40_000):
        hidden, weight, targets = head_inputs(tokens)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ChunkedHead(Distribution(1.0, targets[:0]))(HeadInput(hidden, weight), targets)[:, 0].sum().backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    record_property("figure", f"{peaks[0] / 2**30:.2f} GB for 4,000 tokens, {peaks[1] / 2**30:.2f} GB for 40,000")
    assert peaks[1] < 1.02 * peaks[0]
