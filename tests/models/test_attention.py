import itertools

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

from easyr1.messages import UserError
from easyr1.models import attention
from easyr1.models.kernels import VarlenKernel

CPU = torch.device("cpu")


def stand_in_kernel(bottom_right):
    """What a GPU kernel is documented to do, so that the rows and boundaries it would get are checked here too."""

    def attend(query, key, value, bounds, scale, causal):
        outputs = []
        for (a, b), (c, d) in zip(
            *map(itertools.pairwise, (bounds.queries.tolist(), bounds.keys.tolist())), strict=True
        ):
            assert b - a <= bounds.longest_query and d - c <= bounds.longest_key
            mask = causal_lower_right(b - a, d - c) if bottom_right else torch.ones(b - a, d - c).tril().bool()
            parts = (each.transpose(0, 1)[None] for each in (query[a:b], key[c:d], value[c:d]))
            output = torch.nn.functional.scaled_dot_product_attention(*parts, mask, scale=scale, enable_gqa=True)
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    return VarlenKernel("stand-in", attend)


@pytest.mark.parametrize("kernel", [None, stand_in_kernel(bottom_right=True)], ids=["sdpa", "varlen"])
def test_a_pack_equals_the_dense_definition(monkeypatch, kernel):
    monkeypatch.setattr(attention, "varlen_kernel", lambda *_: kernel)
    segments = [attention.Segment(*each) for each in [(9,), (4, 0), (1, 0), (6, 0), (1,), (3, 4), (2,)]]
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(26, heads, 8, generator=generator) for heads in (6, 2, 2)]
    ours = attention.PackedLayout(segments, CPU).attend(0, *inputs, 0.3)
    torch.testing.assert_close(ours, attention.dense_attention(segments, *inputs, 0.3))


def test_the_start_up_check_refuses_a_kernel_that_aligns_top_left(monkeypatch):
    monkeypatch.setattr(attention, "varlen_kernel", lambda *_: stand_in_kernel(bottom_right=False))
    with pytest.raises(UserError, match=r"kernel \(stand-in\) is wrong.*padding_free=false"):
        attention.check_kernel(CPU, torch.float32, 32)
