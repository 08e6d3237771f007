import itertools
import sys

import numpy as np
import pytest
import torch

from easyr1.learner import fast_paths
from easyr1.messages import UserError
from easyr1.models import attention, kernels, varlen
from easyr1.models.kernels import KERNELS, SDPA, TORCH, Mask
from easyr1.models.layout import PackLayout
from tests.support.prompts import CPU, learner_for

SEGMENTS = [attention.Segment(*fields) for fields in [(9,), (4, 0), (1, 0), (6, 0), (1,), (3, 4), (2,)]]


class StandIn(kernels.Kernel):
    """What a GPU kernel is documented to do, so that the rows and `cu_seqlens` it gets are checked here too."""

    def __init__(self, bottom_right=True):
        self.bottom_right = bottom_right

    def attend(self, query, key, value, sequences, scale, mask):
        outputs = []
        for (a, b), (c, d) in zip(*(itertools.pairwise(starts.tolist()) for starts in sequences[:2]), strict=True):
            assert b - a <= sequences.max_seqlen_q and d - c <= sequences.max_seqlen_k
            place = torch.arange(b - a)[:, None] + ((d - c) - (b - a) if self.bottom_right else 0)
            visible = torch.arange(d - c) <= (place if mask.causal else d - c + 0 * place)
            if mask.window_sizes:
                visible &= torch.arange(d - c) >= place - mask.window_sizes["window_size_left"]
            parts = (states.transpose(0, 1)[None] for states in (query[a:b], key[c:d], value[c:d]))
            output = torch.nn.functional.scaled_dot_product_attention(*parts, visible, scale=scale, enable_gqa=True)
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    def forward(self, qkv, *options):
        return self.attend(*qkv, *options), torch.zeros(qkv[0].shape[1::-1])

    def backward(self, upstream, saved, *options):
        return torch.func.vjp(lambda *qkv: self.attend(*qkv, *options), *saved[:3])[1](upstream)


class Unbuilt(kernels.Kernel):
    def forward(self, *_):
        raise ImportError("undefined symbol: _ZN3c104cuda")


def with_gradients(attend, heads):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(26, count, 8, generator=generator).requires_grad_() for count in heads]
    output = attend(*inputs, 0.3)
    return output, *torch.autograd.grad(output, inputs, torch.randn(output.shape, generator=generator))


@pytest.mark.parametrize(("kernel", "compiled"), [(SDPA, False), (SDPA, True), (TORCH, False)])
def test_a_pack_equals_the_dense_definition(monkeypatch, kernel, compiled):
    monkeypatch.setitem(KERNELS, TORCH, StandIn())
    layout = attention.packed_attention(SEGMENTS, kernel, CPU, compiled)
    torch.testing.assert_close(
        with_gradients(lambda *given: layout.attend(0, *given), (6, 2, 2)),
        with_gradients(lambda *given: attention.dense_attention(SEGMENTS, *given), (6, 2, 2)),
    )


@pytest.mark.parametrize(("kernel", "compiled"), [(SDPA, False), (SDPA, True), (TORCH, False)])
@pytest.mark.parametrize("window", [0, 1, 3, 11])
@pytest.mark.parametrize("images", [[], [(0, 4), (6, 9), (9, 11), (16, 20)]], ids=["text", "images"])
def test_windows_and_image_blocks_equal_the_dense_definition(monkeypatch, kernel, compiled, window, images):
    monkeypatch.setitem(KERNELS, TORCH, StandIn())
    block_of = torch.zeros(26, dtype=torch.long)
    for number, (first, stop) in enumerate(images, 1):  # the last two are in responses, as an agent's may be
        block_of[first:stop] = number
    blocks = attention.ImageBlocks.of(SEGMENTS, block_of.bool().numpy(), kernel, CPU)
    layout = PackLayout(attention.packed_attention(SEGMENTS, kernel, CPU, compiled), blocks)
    torch.testing.assert_close(
        with_gradients(lambda *given: layout.attend(0, *given, Mask(True, window, True)), (6, 2, 2)),
        with_gradients(lambda *given: attention.dense_attention(SEGMENTS, *given, window, block_of), (6, 2, 2)),
    )


@pytest.mark.parametrize("kernel", [SDPA, TORCH])
def test_a_towers_windows_equal_the_dense_definition(monkeypatch, kernel):
    monkeypatch.setitem(KERNELS, TORCH, StandIn())
    windows = varlen.Varlen.of_windows(np.array([0, 9, 10, 26]), kernel, CPU)
    segments = [attention.Segment(length) for length in (9, 1, 16)]
    block_of = torch.tensor([1] * 9 + [2] + [3] * 16)
    torch.testing.assert_close(
        with_gradients(lambda *given: windows.attend(0, *given), (2, 2, 2)),
        with_gradients(lambda *given: attention.dense_attention(segments, *given, block_of=block_of), (2, 2, 2)),
    )


def test_the_custom_op_is_what_it_declares():
    qkv = [torch.randn(26, heads, 8, requires_grad=True) for heads in (6, 2, 2)]
    layout = attention.packed_attention(SEGMENTS, SDPA, CPU, compiled=True)
    outcomes = torch.library.opcheck(torch.ops.easyr1.attention, (*qkv, *layout.tensors, 0.3, True, 3, SDPA))
    assert set(outcomes.values()) == {"SUCCESS"}


def test_a_kernel_that_fails_or_aligns_top_left_gives_way_to_the_next(tiny_model, monkeypatch, caplog):
    installed = {"FlashAttention 3": Unbuilt(), "FlashAttention 4": StandIn(bottom_right=False), TORCH: StandIn()}
    for name, kernel in installed.items():
        monkeypatch.setitem(KERNELS, name, kernel)
    monkeypatch.setattr(fast_paths, "suitable_kernels", lambda *_: list(installed))
    assert str(learner_for(tiny_model("qwen2_5_vl")).fast_paths).startswith("Attention: torch's FlashAttention 2.")
    first, second = (record.message for record in caplog.records)
    assert "without FlashAttention 3" in first and "undefined symbol" in first
    assert "without FlashAttention 4" in second and "differ from the reference computation's" in second


def test_the_run_stops_if_even_sdpa_is_wrong(tiny_model, monkeypatch):
    monkeypatch.setattr(attention, "additive_mask", lambda query, key, _: torch.zeros(len(query), len(key)))
    with pytest.raises(UserError, match=r"kernel \(SDPA\) is wrong.*padding_free=false"):
        learner_for(tiny_model("llama"))


@pytest.mark.parametrize(
    ("generation", "dtype", "expected"),
    [
        (7, torch.float16, []),
        (8, torch.bfloat16, [TORCH]),
        (9, torch.bfloat16, ["FlashAttention 3", "FlashAttention 4", TORCH]),
        (9, torch.float32, []),
        (10, torch.bfloat16, ["FlashAttention 4", TORCH]),
    ],
)
def test_kernels_suit_the_card(monkeypatch, install, generation, dtype, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    install("flash_attn_3-3.0.0b1")
    install("flash_attn_4-4.0.0b43")
    assert kernels.suitable_kernels(torch.device("cuda"), dtype) == expected


def test_the_early_cute_module_of_flash_attn_2_is_left_alone(monkeypatch, install):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    package = install("flash_attn-2.8.3") / "flash_attn"
    (package / "cute").mkdir(parents=True)
    for name in ("__init__.py", "flash_attn_interface.py", "cute/interface.py"):
        (package / name).touch()
    (package / "cute/__init__.py").write_text("raise AttributeError('cutlass.cute.core has no attribute ThrMma')")
    assert kernels.suitable_kernels(torch.device("cuda"), torch.bfloat16) == ["FlashAttention 2", TORCH]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """`install("name-version")` adds a distribution, and hides the machine's own FlashAttention."""
    monkeypatch.setattr(sys, "path", [str(tmp_path)])

    def add(name):
        (tmp_path / f"{name}.dist-info").mkdir()
        (tmp_path / f"{name}.dist-info/METADATA").write_text(f"Name: {name.partition('-')[0]}\n")
        return tmp_path

    add("torch-2.16.0")
    return add
