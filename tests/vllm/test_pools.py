"""The memory pools of vLLM's sleep. Its allocator is the real one, and the pools, which need CUDA, are stand-ins."""

import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from easyr1.cluster.services import learner
from easyr1.engines.vllm.engine import VllmEngine
from tests.support.prompts import config_for

pytestmark = pytest.mark.vllm

GIB = 2**30


class Pool:
    def __init__(self, allocated, reserved):
        self.segment = {"allocated_size": allocated * GIB, "total_size": reserved * GIB}

    def snapshot(self):
        return [self.segment]


@pytest.fixture
def allocator(monkeypatch):
    from vllm.device_allocator.cumem import CuMemAllocator

    allocator = CuMemAllocator()
    allocator.allocator_and_pools = {"weights": [(Pool(15, 16), None)], "kv_cache": [(Pool(25, 25), None)]}
    monkeypatch.setattr(CuMemAllocator, "instance", allocator)
    return allocator


@pytest.mark.parametrize("asleep", [False, True])
def test_closing_frees_the_pools_only_if_sleep_has_not(allocator, asleep):
    pool = weakref.ref(allocator.allocator_and_pools["weights"][0][0])
    core = SimpleNamespace(engine_core=SimpleNamespace(shutdown=allocator.release_pools))  # as its GPU worker does
    VllmEngine.close(SimpleNamespace(asleep=asleep, core=core, queue=mock.Mock()))
    assert not allocator.allocator_and_pools and (pool() is not None) == asleep


def test_peak_memory_leaves_the_pools_out(allocator, tiny_model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 90 * GIB)  # more than an H100 has
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: 100 * GIB)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(learner, "peak_flops", lambda device: None)
    config = config_for(tiny_model("llama"), "worker.rollout.name=vllm")
    service = SimpleNamespace(config=config, device=torch.device("cuda"), colocated_engine=object())
    assert learner.LearnerService.usage(service) == {"max_memory_allocated_gb": 50, "max_memory_reserved_gb": 59}
