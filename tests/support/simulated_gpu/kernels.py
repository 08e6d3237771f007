"""The operators that torch has for CUDA only, written from their definitions, with the demands that CUDA's make."""

from itertools import pairwise

import torch

aten = torch.ops.aten


def _sequences(qkv, cu_seqlens_q, cu_seqlens_k, max_q, max_k):
    """Each sequence's rows among the queries, and among the keys."""
    query, key, value = qkv
    assert query.dtype == key.dtype == value.dtype and query.dtype in (torch.float16, torch.bfloat16)
    assert all(each.ndim == 3 and each.stride(2) == 1 for each in qkv) and key.shape == value.shape
    assert query.shape[2] % 8 == 0 and query.shape[2] <= 256 and query.shape[1] % key.shape[1] == 0
    rows = []
    for cu_seqlens, longest, states in ((cu_seqlens_q, max_q, query), (cu_seqlens_k, max_k, key)):
        assert cu_seqlens.dtype == torch.int32 and cu_seqlens.is_contiguous()
        ends = torch._C.TensorBase.tolist(cu_seqlens)
        rows.append([slice(start, end) for start, end in pairwise(ends)])
        assert ends[-1] == len(states) and longest >= max(each.stop - each.start for each in rows[-1])
    return zip(*rows, strict=True)


def _per_query_head(query, key, value):
    """From [tokens, heads, dim] to float32 [query heads, tokens, dim]."""
    repeats = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    return (each.float().transpose(0, 1) for each in (query, key, value))


def _scores(query, key, causal, scale, window_size_left=-1):
    """[heads, queries, keys]. The queries are the last of the keys."""
    queries, keys = query.shape[1], key.shape[1]
    back = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    hidden = (back < 0) & causal
    if window_size_left >= 0:
        hidden |= back > window_size_left
    return (query @ key.mT * scale).masked_fill(hidden, -torch.inf)


def flash_attention_forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, **window):
    assert not dropout and not debug
    output, log_sum_exp = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for queries, keys in _sequences((query, key, value), cu_q, cu_k, max_q, max_k):
        q, k, v = _per_query_head(query[queries], key[keys], value[keys])
        scores = _scores(q, k, causal, scale, **window)
        output[queries], log_sum_exp[:, queries] = (scores.softmax(2) @ v).transpose(0, 1), scores.logsumexp(2)
    return output, log_sum_exp, torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def flash_attention_backward(upstream, query, key, value, output, log_sum_exp, *others, scale, **window):
    """As the real one does, it relies on the `output` and the `log_sum_exp` that it is handed."""
    *sequences, dropout, causal, _, _ = others
    assert not dropout and upstream.dtype == output.dtype == query.dtype and log_sum_exp.dtype == torch.float32
    gradients = [torch.empty_like(each) for each in (query, key, value)]
    for queries, keys in _sequences((query, key, value), *sequences):
        q, k, v = _per_query_head(query[queries], key[keys], value[keys])
        d_output, out = (each[queries].float().transpose(0, 1) for each in (upstream, output))
        weights = (_scores(q, k, causal, scale, **window) - log_sum_exp[:, queries, None]).exp()
        d_scores = weights * (d_output @ v.mT - (d_output * out).sum(2, keepdim=True)) * scale
        gradients[0][queries] = (d_scores @ k).transpose(0, 1)
        for gradient, per_head in zip(gradients[1:], (d_scores.mT @ q, weights.mT @ d_output), strict=True):
            gradient[keys] = per_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(gradients)


def bmm_into(left, right, out_dtype):
    assert left.dtype == right.dtype and out_dtype in (torch.float32, left.dtype)
    return torch.bmm(left.to(out_dtype), right.to(out_dtype))


def histc(values, *arguments):
    """CUDA's takes integers too."""
    return torch.histc(values.double(), *arguments).to(values.dtype)


CUDA_ONLY = {
    aten.histc.default: histc,
    aten._flash_attention_forward.default: flash_attention_forward,
    aten._flash_attention_backward.default: flash_attention_backward,
    aten.bmm.dtype: bmm_into,
}
