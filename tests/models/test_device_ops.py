import copy

import pytest
import torch

from easyr1.models import device_ops

pytestmark = pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="needs oneDNN")


@pytest.mark.parametrize("shape", [(1, 37), (2, 19, 37), (0, 37), (37,)])
@pytest.mark.parametrize(("bias", "trains"), [(True, True), (False, True), (True, False)])
def test_onednn_gives_torchs_outputs_and_gradients(monkeypatch, shape, bias, trains):
    monkeypatch.setattr(device_ops, "onednn_is_faster", lambda: True)
    torch.manual_seed(0)
    plain = torch.nn.Linear(37, 21, bias).requires_grad_(trains)
    device_ops.use_fastest_matmuls(fast := copy.deepcopy(plain), torch.device("cpu"))
    assert type(fast) is not torch.nn.Linear
    strided, upstream = torch.randn(*shape, 2)[..., 0].requires_grad_(), torch.randn(21).expand(*shape[:-1], 21)
    results = []
    for layer in (plain, fast):
        wanted = [strided, *(parameter for parameter in layer.parameters() if trains)]
        results.append([output := layer(strided), *torch.autograd.grad(output, wanted, upstream)])
    torch.testing.assert_close(*results)
