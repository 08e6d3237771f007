import numpy as np
import pytest

from easyr1.learner.packing import Budget, Pack, even_out, flatten, plan_packs
from easyr1.records import Branch, Prompt, Trunk


def trunk(prompt, *responses):
    positions = np.arange(len(prompt))[None]
    branches = [Branch(np.array(ids), np.zeros(len(ids))) for ids in responses]
    return Trunk(Prompt("", np.array(prompt), positions), branches)


def test_the_layout_of_a_pack():
    flat = flatten(Pack([trunk([1, 2, 3], [10, 11, 12], [20], [30, 31]), trunk([4], [40, 41])]), multiple=3)
    assert flat.ids.tolist() == [1, 2, 3, 10, 11, 30, 4, 40, 0]
    assert flat.positions.tolist() == [[0, 1, 2, 3, 4, 3, 0, 1, 0]]
    assert flat.segments == [(3, None), (2, 0), (1, 0), (1, None), (1, 3), (1, None)]
    assert flat.predictors.tolist() == [2, 3, 4, 2, 2, 5, 6, 7]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_every_response_is_packed_once_within_the_budget(seed, padded):
    rng = np.random.default_rng(seed)
    trunks = [trunk([1] * rng.integers(1, 90), *([2] * n for n in rng.integers(1, 60, 8))) for _ in range(12)]
    budget = Budget(tokens=rng.integers(50, 900), responses=rng.integers(2, 30))
    packs = plan_packs(trunks, budget, padded)
    packed = [(id(part.prompt), id(branch)) for pack in packs for part in pack.trunks for branch in part.branches]
    assert sorted(packed) == sorted((id(each.prompt), id(branch)) for each in trunks for branch in each.branches)
    for pack in packs:
        tokens = sum(part.tokens for part in pack.trunks)
        if padded:
            [part] = pack.trunks
            tokens = len(part.branches) * (len(part.prompt.ids) + max(len(branch.ids) for branch in part.branches))
        assert len(pack.branches) == 1 or (tokens <= budget.tokens and len(pack.branches) <= budget.responses)


def test_a_group_that_fits_is_never_split():
    packs = plan_packs([trunk([1] * 50, *[[2] * 5] * 8) for _ in range(5)], Budget(tokens=200), padded=False)
    assert [[len(part.branches) for part in pack.trunks] for pack in packs] == [[8, 8], [8, 8], [8]]


def sizes(packs):
    return sorted(sum(each.tokens for each in pack.trunks) for pack in packs)


def test_a_small_last_pack_is_filled_from_the_others():
    budget = Budget(tokens=400)
    packs = plan_packs([trunk([1] * 60, [2] * 40) for _ in range(9)], budget, padded=False)
    assert sizes(packs) == [100, 400, 400]
    assert sizes(even_out(packs, 3, budget)) == [300, 300, 300]
    assert sizes(even_out(packs, 4, budget)) == [200, 200, 200, 300]  # another rank needs four
    assert sizes(even_out(packs, 12, budget)) == [100] * 9


@pytest.mark.parametrize("seed", range(10))
def test_even_packs_hold_the_same_within_the_budget(seed):
    rng = np.random.default_rng(seed)
    trunks = [trunk([1] * rng.integers(1, 90), *([2] * n for n in rng.integers(1, 60, 4))) for _ in range(30)]
    budget = Budget(tokens=rng.integers(400, 2000), responses=rng.choice([12, np.inf]))
    packs = plan_packs(trunks, budget, padded=False)
    even = even_out(packs, len(packs) + seed % 3, budget)
    assert sorted(id(b) for pack in even for b in pack.branches) == sorted(map(id, Pack(trunks).branches))
    assert len(even) == len(packs) + seed % 3 and sizes(even)[-1] <= sizes(packs)[-1]
    assert all(len(pack.branches) <= budget.responses for pack in even)
    if budget.responses == np.inf:
        assert sizes(even)[-1] - sizes(even)[0] <= max(each.tokens for each in trunks)
