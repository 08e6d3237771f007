"""The stand-ins that let the real learner run on the meta device, as rank 0 of a cluster that is not there."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard import _fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmark.cost.counter import GPU, Counter
from benchmark.cost.fused import counting_backend
from easyr1.config.schema import Config
from easyr1.learner import loading, sharding
from easyr1.learner.ranks import Ranks
from easyr1.models import attention, head, kernels
from easyr1.models.families import qwen_vl
from easyr1.preflight.cards import named_card

H100_BYTES = named_card("H100").bytes


@contextmanager
def meta_gpu(config: Config) -> Iterator[tuple[Ranks, Counter]]:
    counter = Counter()
    compile_for_real = torch.compile

    def compile_for_counting(function, **options):
        return compile_for_real(function, **options | {"backend": counting_backend(counter)})

    kernel = kernels.VarlenKernel("counted", lambda *arguments: _Attention.apply(counter, *arguments))
    patches = [
        mock.patch.object(torch, "meta", torch.cpu, create=True),  # streams and events that do nothing
        mock.patch.dict(sys.modules, {"torch.meta": torch.cpu}),
        mock.patch.object(_fully_shard, "_get_device_from_mesh", lambda _: GPU),
        mock.patch.object(FSDPParamGroup, "_validate_no_meta_params"),
        mock.patch.object(torch, "tensor", _through_the_host(torch.tensor)),
        mock.patch.object(torch, "as_tensor", _through_the_host(torch.as_tensor)),
        mock.patch.object(torch, "compile", compile_for_counting),
        mock.patch.object(loading, "_fill"),
        mock.patch.object(attention, "varlen_kernel", lambda *_: kernel),
        mock.patch.object(qwen_vl, "varlen_kernel", lambda *_: kernel),
        mock.patch("easyr1.learner.learner.check_kernel"),
        mock.patch("torch.equal", lambda *_: True),
        mock.patch.object(
            sharding.psutil, "virtual_memory", lambda: SimpleNamespace(total=H100_BYTES * config.world_size)
        ),
        mock.patch.dict(head._CHUNK_ELEMENTS, meta=head._CHUNK_ELEMENTS["cuda"]),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=0, world_size=config.learner_ranks)
        stack.callback(dist.destroy_process_group)
        sys.excepthook = sys.__excepthook__  # every new group would add its rank to a traceback's lines
        stack.callback(torch.compiler.reset)
        stack.callback(head._compiled.cache_clear)
        with counter:
            yield Ranks.of_this_process(GPU, config.worker.actor.ulysses_size, timedelta(minutes=1)), counter


def _through_the_host(make):
    """torch makes a meta tensor without looking at the data. For a GPU it fills a host tensor, and copies that."""

    def made(data, dtype=None, device=None, **options) -> Tensor:
        tensor = make(data, dtype=dtype, **options)
        return tensor if device is None else tensor.to(device)

    return made


def attention_flops(query: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, causal: bool) -> float:
    """Of the forward pass: two products for every pair of a query and a key that it sees."""
    queries, keys = cu_seqlens_q.diff().double(), cu_seqlens_k.diff().double()
    pairs = queries * keys - (queries * (queries - 1) / 2 if causal else 0)
    return 4 * float(pairs.sum()) * query.shape[1] * query.shape[2]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, counter, query, key, value, bounds, scale, causal):
        ctx.flops = attention_flops(query, counter.values_of(bounds.queries), counter.values_of(bounds.keys), causal)
        ctx.counter = counter
        counter.add_product(ctx.flops, ("attention", query.shape))
        output = query.new_empty(query.shape)
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx, upstream):
        query, key, value, _ = ctx.saved_tensors
        ctx.counter.add_product(2 * ctx.flops, "attention's gradients")
        ctx.counter.counts.recomputed_flops += ctx.flops / 2  # the kernel computes the scores again
        return None, *(each.new_empty(each.shape) for each in (query, key, value)), None, None, None
