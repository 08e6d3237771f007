import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from easyr1.models import head
from easyr1.models.head import ChunkedHead, Distribution, HeadInput, score_logits

BANNED = torch.tensor([3, 49])


def random(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("rows_per_chunk", [1, 7, 100])
def test_chunks_equal_plain_autograd(monkeypatch, rows_per_chunk):
    monkeypatch.setitem(head._CHUNK_ELEMENTS, "cpu", 50 * rows_per_chunk)
    distribution, targets = Distribution(0.8, BANNED, top_p=0.9), torch.arange(4, 27)
    hidden, weight = random(23, 8, seed=0).requires_grad_(), random(50, 8, seed=1).requires_grad_()
    reference, upstream = HeadInput(random(23, 8, seed=2), random(50, 8, seed=3)), random(23, 4, seed=4)
    ours = ChunkedHead(distribution, entropy_gradient=True)(HeadInput(hidden, weight), targets, reference)
    plain = score_logits(hidden @ weight.T, targets, distribution, reference.hidden @ reference.weight.T)
    torch.testing.assert_close(ours, plain)
    gradients = [torch.autograd.grad(each, (hidden, weight), upstream) for each in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_nothing_as_large_as_the_logits_is_kept(monkeypatch):
    monkeypatch.setitem(head._CHUNK_ELEMENTS, "cpu", 10_000)
    hidden, weight = random(400, 8, seed=0).requires_grad_(), random(1000, 8, seed=1).requires_grad_()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.numel()) or each, lambda each: each):
        ChunkedHead(Distribution(1.0, BANNED))(HeadInput(hidden, weight), torch.arange(400))
    assert sum(kept) == hidden.numel() + weight.numel() + 400


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (-1, 0.7), (8, 0.9), (500, 0.01)])
def test_truncation_equals_transformers(top_k, top_p):
    logits = 2 * random(30, 50, seed=0)
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k if top_k > 0 else 50)(None, logits))
    kept = Distribution(1.0, BANNED[:0], top_k, top_p).kept(logits.log_softmax(-1))
    assert torch.equal(kept, warped.isfinite())
