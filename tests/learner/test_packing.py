import numpy as np
import pytest

from easyr1.learner.packing import Budget, Pack, flatten, plan_packs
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
