"""What each gloo rank of test_sharded.py runs to try the weight sync's buckets."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from easyr1.cluster.services.weight_transfer import WeightReceiver, WeightSender
from easyr1.learner import buckets
from easyr1.learner.ranks import Ranks
from tests.support.prompts import CPU, config_for

BUCKET_BYTES = 40_000  # a few of a tiny model's tensors, and less than its largest
ENGINES = 2


@contextmanager
def bucket_lengths():
    """Gives a list that gets the number of tensors in each all-gather."""
    lengths = []
    with mock.patch.object(buckets, "_all_gather", wraps=buckets._all_gather) as all_gather:
        yield lengths
    lengths += [len(call.args[0]) for call in all_gather.call_args_list]


def one_by_one(learner, dtype, merges):
    """The plain way: DTensor gathers each tensor in fp32, and the casts come last."""
    whole = {}
    for name, parameter in learner.weights.parameters.items():
        tensor = parameter.detach().float()
        whole[name] = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    lora = learner.config.worker.actor.model.lora
    for module in [name.removesuffix(".lora_A.weight") for name in whole if ".lora_A." in name]:
        if merges(module):
            down, up = whole.pop(f"{module}.lora_A.weight"), whole.pop(f"{module}.lora_B.weight")
            whole[f"{module}.weight"] = whole[f"{module}.weight"].addmm(up, down, alpha=lora.alpha / lora.rank)
    return {name: tensor.to(dtype) for name, tensor in whole.items()} | learner.weights.buffers


def gather_both_ways(learner):
    def merges(module):
        return "visual" in module

    with bucket_lengths() as lengths:
        streamed = dict(learner.weights.stream(torch.bfloat16, merges))
    plain = one_by_one(learner, torch.bfloat16, merges)
    return {"in buckets": streamed, "one by one": plain, "bucket lengths": lengths}


def odd_shapes():
    """Whole tensors, and the dtype that each is wanted in. The third stays unsharded."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(5, 3), (1,), (6, 2), (2, 3, 7), (8, 1), (101, 200), (3,), (9, 5)]
    dtypes = [torch.bfloat16, torch.float32, torch.float16]
    return [(torch.randn(shape, generator=generator), dtypes[index % 3]) for index, shape in enumerate(shapes)]


def gather_odd_shapes():
    mesh = Ranks(CPU, dist.get_rank(), dist.get_world_size()).mesh(fsdp_size=-1)
    wanted = [
        buckets.Wanted(whole if index == 2 else distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None), dtype)
        for index, (whole, dtype) in enumerate(odd_shapes())
    ]
    with bucket_lengths() as lengths:
        tensors = list(buckets.all_gather_in_buckets(wanted, CPU))
    return tensors, lengths


def broadcast_to_two_engines(learner):
    """One sync that works, and one whose second broadcast fails. The engines are threads of the first two ranks."""
    layout = ["worker.hybrid_engine=false", f"worker.rollout.engine_num={ENGINES}", "trainer.n_gpus_per_node=6"]
    config = config_for(learner.config.worker.actor.model.model_path, *layout, "synchronizer.sync_timeout=60")
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    sender, received = WeightSender(config, learner), {}
    connection = [sender.open() if sender.is_first else None]
    dist.broadcast_object_list(connection)
    rendezvous, specs = connection[0]

    engine = SimpleNamespace(wake=lambda weights, version, after_sync: received.update(weights))
    with ThreadPoolExecutor(1) as pool:
        receivers = [WeightReceiver(config, engine, CPU)] if dist.get_rank() < ENGINES else []
        receiving = [pool.submit(receiver.receive, rendezvous, specs, 1) for receiver in receivers]
        failures = [sender.broadcast(rendezvous, specs)]
        for future in receiving:
            future.result()

    with mock.patch.object(sender.group, "broadcast", side_effect=[None, RuntimeError("the engines are gone")]) as send:
        failures.append(sender.broadcast(rendezvous, specs))
    plain = one_by_one(
        learner, sender.weights.dtype, lambda _: True
    )  # its collectives pair up only if the ranks are in step
    return {"received": received, "one by one": plain, "failures": failures, "broadcasts when failing": send.call_count}
