"""The learner's fast paths at the layer sizes of Qwen2.5-VL-7B, each checked and timed against the plain one."""

import pytest

pytest.importorskip("omegaconf")

import torch
from torch._dynamo.utils import counters

from easyr1.engines.registry import load_prompt_format
from easyr1.learner import fast_paths, offload
from easyr1.learner.packing import Pack
from easyr1.learner.ranks import Ranks
from easyr1.records import MiniBatch
from tests.support.marks import extra
from tests.support.memory import full_trunks
from tests.support.prompts import config_for, gradients_of, grpo_learner, mixed_trunks
from tests.support.simulated_gpu import SIMULATED, sized
from tests.support.timing import beside_plain, milliseconds
from tests.support.tiny_models import build

pytestmark = pytest.mark.gpu
CUDA, ACTOR = torch.device("cuda", 0), "worker.actor."
TEXT = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
VISION = {"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "depth": 8, "window_size": 112}
VISION |= {"fullatt_block_indexes": [7]}
NARROW = {"initializer_range": 0.02}
BASE = ["trainer.device=cuda", "trainer.n_gpus_per_node=1", f"data.max_response_length={sized(330, 9)}"]
BASE += ["worker.rollout.n=5"]
BASE += [f"{ACTOR}fsdp.torch_dtype=bf16", f"{ACTOR}optim.strategy=adamw_bf16", f"{ACTOR}max_tokens_per_pack=17000"]
EAGER = f"{ACTOR}use_torch_compile=false"


def learner_on_gpu(folder, *overrides):
    config = config_for(folder, *BASE, *overrides)
    return grpo_learner(config, load_prompt_format(config), Ranks(CUDA))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    text, vision = sized(TEXT, {}) | NARROW, sized(VISION, {}) | NARROW
    return build("qwen2_5_vl", tmp_path_factory.mktemp("wide"), text, vision, CUDA, torch.bfloat16)


@pytest.fixture(scope="module")
def fast(model):
    return learner_on_gpu(model)


@pytest.fixture(scope="module")
def plain(model):
    """Eager layers, and the tower's products as transformers makes them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("easyr1.models.families.qwen_vl.align_products", lambda _: None)
        patch.setattr(
            "easyr1.models.families.qwen_vl.embed_patches",
            lambda conv, x: conv(x.view(-1, *conv.weight.shape[1:])).flatten(1),
        )
        return learner_on_gpu(model, EAGER)


def pack_of(learner, groups):
    return full_trunks(learner.config, learner.policy.format, groups, text_tokens=40, image_side=sized(504, 56))


def relative_error(ours, expected):
    flat = [torch.cat([each[name].flatten() for name in expected]) for each in (ours, expected)]
    return float((flat[0] - flat[1]).norm() / flat[1].norm())


def test_every_fast_path_passes_its_start_up_check(fast, record_property):
    record_property("figure", str(fast.fast_paths))
    paths = fast.fast_paths
    assert paths.fast_tower and paths.compiled_layers and paths.compiled_blocks and paths.compiled_head


@pytest.mark.extra
@pytest.mark.parametrize("checkpointed", [2, 1, 0])
def test_compiled_layers(fast, plain, checkpointed, record_property):
    """Two layers and eight vision blocks, on 16,000 tokens. The plain ones are all checkpointed."""
    fast.policy.checkpoint_layers(checkpointed)
    trunks = pack_of(fast, 8)
    ours, expected = gradients_of(fast, trunks), gradients_of(plain, trunks)
    assert (ours[0] - expected[0]).abs().mean() < 0.02 and relative_error(ours[1], expected[1]) < 0.05

    def passes(learner):
        return lambda: learner.policy(Pack(trunks), None).hidden.sum().backward()

    record_property("figure", beside_plain(passes(fast), passes(plain)))
    fast.optimizer.zero_grad()
    plain.optimizer.zero_grad()


@pytest.mark.extra
@pytest.mark.parametrize("compiled", [False, True])
def test_the_aligned_tower(fast, plain, compiled, monkeypatch, record_property):
    """Eight checkpointed blocks, on 15,500 patches."""
    fast.policy.checkpoint_layers(2)
    monkeypatch.setattr(fast.policy.blocks, "compiled", compiled)
    spans = [fast.policy.tower.whole(trunk.prompt.media[0]) for trunk in pack_of(fast, 12)]
    ours, expected = (each.policy.tower.features(spans, CUDA).float() for each in (fast, plain))
    assert (ours - expected).norm() < 0.03 * expected.norm()

    def passes(learner):
        return lambda: learner.policy.tower.features(spans, CUDA).sum().backward()

    record_property("figure", beside_plain(passes(fast), passes(plain)))
    fast.optimizer.zero_grad()
    plain.optimizer.zero_grad()


@pytest.mark.extra
def test_a_frozen_tower_in_batches(model, monkeypatch, record_property):
    tower = learner_on_gpu(model, EAGER, f"{ACTOR}model={{freeze_vision_tower: true, vision_cache_gb: 0}}").policy.tower
    config, side = config_for(model, *BASE), sized(336, 56)
    spans = [
        tower.whole(trunk.prompt.media[0]) for trunk in full_trunks(config, tower.packed_model.format, 32, 1, side)
    ]

    def one_by_one():
        return torch.cat([tower.features([span], CUDA) for span in spans]).float()

    assert (tower.features(spans, CUDA) - one_by_one()).norm() < 0.03 * one_by_one().norm()
    record_property("figure", beside_plain(lambda: tower.features(spans, CUDA), one_by_one))


@pytest.mark.skipif(SIMULATED, reason="needs a compiler")
def test_no_length_compiles_again(fast):
    fast.policy.checkpoint_layers(1)
    everything = [*mixed_trunks(fast.policy.format), *pack_of(fast, 8)]
    for index, trunks in enumerate([everything, everything[:1], everything[1:3], [], everything[5:]]):
        gradients_of(fast, trunks, MiniBatch.of(everything))
        fast.compute_log_probs(trunks, "actor")
        if index == 0:
            graphs = counters["stats"]["unique_graphs"]
    assert counters["stats"]["unique_graphs"] == graphs and fast.policy.layers.compiled


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("family", ["qwen2_5_vl", *extra("qwen3_vl", "smolvlm")])
def test_a_pack_never_waits_for_the_gpu(tiny_model, family, frozen):
    if family == "smolvlm":
        pytest.importorskip("num2words")
    learner = learner_on_gpu(tiny_model(family), EAGER, f"{ACTOR}model.freeze_vision_tower={frozen}")

    def run(seed):
        pack = Pack(trunks := mixed_trunks(learner.policy.format, seed=seed))
        learner.compute_loss(pack, learner.policy(pack, learner.head), MiniBatch.of(trunks))[0].backward()

    run(0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run(0)  # a frozen tower's features are cached
        run(1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.grad.isfinite().all() for each in learner.weights.trainable.values())


@pytest.mark.extra
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "smolvlm"])
def test_other_families_compile(tiny_model, family):
    if family == "smolvlm":
        pytest.importorskip("num2words")
    learners = [learner_on_gpu(tiny_model(family), *each) for each in ([], [EAGER])]
    ours, expected = (gradients_of(each, mixed_trunks(each.policy.format)) for each in learners)
    assert learners[0].policy.layers.compiled and learners[0].policy.blocks.compiled
    assert (ours[0] - expected[0]).abs().mean() < 0.03 and relative_error(ours[1], expected[1]) < 0.15


def test_pinned_offloading(record_property):
    """2 GB there and back, beside a plain copy into fresh memory."""
    fast_paths.check_offloading(CUDA)
    tensors = [torch.randn(sized(2**24, 2**14), device=CUDA) for _ in range(32)]
    expected, offloader = [each.cpu() for each in tensors], offload.Offloader(tensors, CUDA, pinned=True)
    before = torch.cuda.memory_allocated()
    offloader.offload()
    assert before - torch.cuda.memory_allocated() == sum(each.nbytes for each in expected)
    assert all(map(torch.equal, map(offloader.reachable, tensors), expected))
    pinned = milliseconds(lambda: (offloader.offload(), offloader.wait()))
    assert offloader.pinned and all(map(torch.equal, (each.cpu() for each in tensors), expected))
    pageable = milliseconds(lambda: [each.cuda() for each in [each.cpu() for each in tensors]], repeats=2)
    record_property("figure", f"{pinned:.0f} ms, and {pageable:.0f} ms plain")


def test_memory_that_cannot_be_pinned_leaves_cuda_usable(caplog):
    buffer = torch.empty(2**20, dtype=torch.uint8)
    assert offload._pin(buffer) and not offload._pin(buffer)  # not twice
    offload._unpin(buffer)
    assert "continues without pinned offloading" in caplog.text and torch.ones(3, device=CUDA).sum().item() == 3
