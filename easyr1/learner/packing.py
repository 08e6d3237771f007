"""Cutting trunks into micro-batches, and laying one out as `prompt A, A1 ... An, prompt B, B1 ...`.

For an agent, A1 is a whole chain of turns, with what it observed between them. Only sampled tokens get a predictor.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from easyr1.config.schema import Config
from easyr1.models.attention import Segment
from easyr1.models.plain import continued_positions
from easyr1.records import Branch, Prompt, Trunk


@dataclass(frozen=True)
class Budget:
    """What one pass may hold. A single response with its prompt always goes, whatever its size."""

    tokens: float = math.inf
    responses: float = math.inf

    @classmethod
    def of(cls, config: Config, training: bool) -> "Budget":
        actor, data = config.worker.actor, config.data
        rows = (
            actor.micro_batch_size_per_device_for_update
            if training
            else actor.micro_batch_size_per_device_for_experience
        )
        if not actor.dynamic_batching:
            return cls(responses=rows * actor.ulysses_size)
        tokens = actor.max_tokens_per_pack
        if not isinstance(tokens, int):  # unset, or `auto` where there is no card to choose for
            tokens = rows * (data.max_prompt_length + data.max_response_length)
        return cls(tokens=tokens * actor.ulysses_size)

    def holds(self, tokens: int, responses: int) -> bool:
        return tokens <= self.tokens and responses <= self.responses


@dataclass(frozen=True, eq=False)
class Pack:
    trunks: list[Trunk]

    @cached_property
    def branches(self) -> list[Branch]:
        return [branch for trunk in self.trunks for branch in trunk.branches]

    def per_token(self, field: str) -> np.ndarray:
        """A field of the branches, end to end."""
        return np.concatenate([getattr(branch, field) for branch in self.branches])


@dataclass(frozen=True, eq=False)
class FlatPack:
    ids: np.ndarray  # [tokens]
    positions: np.ndarray  # [axes, tokens]
    segments: list[Segment]
    predictors: np.ndarray  # [response tokens]: the token whose hidden state predicts each


def flatten(pack: Pack, multiple: int = 1) -> FlatPack:
    """The length is padded to a multiple of `multiple`, with a segment that nothing sees.

    It is at least twice that, since a compiled layer would need another graph for a single token.
    """
    ids, positions, predictors = [], [], []
    segments: list[Segment] = []
    length = 0
    for trunk in pack.trunks:
        prompt, prompt_index = trunk.prompt, len(segments)
        ids.append(prompt.ids)
        positions.append(prompt.positions)
        segments.append(Segment(len(prompt.ids)))
        length += len(prompt.ids)
        shared, prompt_end = len(prompt.ids), length - 1
        for chain in trunk.chains:
            last, response = trunk.prompt_of(chain[-1]), chain[-1].ids[:-1]  # the last token predicts nothing
            for branch in chain:
                places = len(trunk.prompt_of(branch).ids) - shared - 1 + np.arange(len(branch.ids))  # in the chain
                predictors.append(np.where(places < 0, prompt_end, length + places))
            if fed := trunk.tokens_of(chain) - 1:
                ids += [last.ids[shared:], response]
                positions += [last.positions[:, shared:], continued_positions(last, len(response))]
                segments.append(Segment(fed, prompt_index))
                length += fed
    if padding := max(-length % multiple, 2 * multiple - length):
        ids.append(np.zeros(padding, np.int64))
        positions.append(np.zeros((len(positions[0]), padding), np.int64))
        segments.append(Segment(padding))
    return FlatPack(np.concatenate(ids), np.concatenate(positions, axis=1), segments, np.concatenate(predictors))


def plan_packs(trunks: list[Trunk], budget: Budget, padded: bool) -> list[Pack]:
    """First fit, largest first. On the padded path a pack holds rows of one prompt."""
    if padded:
        return [Pack([part]) for trunk in trunks for each in _by_prompt(trunk) for part in _split(each, budget, padded)]
    parts = [part for trunk in trunks for part in _split(trunk, budget, padded)]
    packs: list[list[Trunk]] = []
    loads: list[tuple[int, int]] = []  # tokens and responses
    for part in sorted(parts, key=lambda part: -part.tokens):
        tokens, responses = part.tokens, len(part.chains)
        fits = (i for i, load in enumerate(loads) if budget.holds(load[0] + tokens, load[1] + responses))
        if (index := next(fits, len(packs))) == len(packs):
            packs.append([])
            loads.append((0, 0))
        packs[index].append(part)
        loads[index] = (loads[index][0] + tokens, loads[index][1] + responses)
    return [Pack(each) for each in packs]


def even_out(packs: list[Pack], count: int, budget: Budget) -> list[Pack]:
    """The same trunks in up to `count` packs of about equal size.

    Ranks wait for each other at every layer, so a micro-batch takes as long as its fullest pack on any rank.
    """
    bins = [list(pack.trunks) for pack in packs] + [[] for _ in range(count - len(packs))]

    def tokens(trunks: list[Trunk]) -> int:
        return sum(trunk.tokens for trunk in trunks)

    def move_one() -> bool:
        """From the fullest pack that can spare one to the emptiest: the trunk that leaves them nearest to equal."""
        emptiest, *others = sorted(bins, key=tokens)
        load, responses = tokens(emptiest), sum(len(trunk.chains) for trunk in emptiest)
        for fuller in reversed(others):
            gap = tokens(fuller) - load
            helpful = (trunk for trunk in fuller if trunk.tokens < gap)
            if movable := [each for each in helpful if budget.holds(load + each.tokens, responses + len(each.chains))]:
                fuller.remove(trunk := min(movable, key=lambda trunk: abs(gap - 2 * trunk.tokens)))
                emptiest.append(trunk)
                return True
        return False

    while move_one():
        pass
    return [Pack(trunks) for trunks in bins if trunks]


def _split(trunk: Trunk, budget: Budget, padded: bool) -> list[Trunk]:
    """Parts that each fit the budget. Each repeats the prompt, so there are as few as first fit finds."""
    parts: list[list[list[Branch]]] = []
    for chain in sorted(trunk.chains, key=lambda chain: -trunk.tokens_of(chain)):
        for part in parts:
            rows, shared = len(part) + 1, len(trunk.prompt.ids)
            if padded:
                tokens = rows * (shared + trunk.tokens_of(part[0]))
            else:
                tokens = shared + sum(map(trunk.tokens_of, [*part, chain]))
            if budget.holds(tokens, rows):
                part.append(chain)
                break
        else:
            parts.append([chain])
    return [Trunk(trunk.prompt, [branch for chain in part for branch in chain]) for part in parts]


def _by_prompt(trunk: Trunk) -> list[Trunk]:
    """Every turn under its own whole prompt."""
    branches: dict[Prompt, list[Branch]] = defaultdict(list)
    for branch in trunk.branches:
        branches[trunk.prompt_of(branch)].append(branch)
    return [Trunk(*each) for each in branches.items()]


def filler_pack() -> Pack:
    """For a rank with fewer packs than the others, which must still take part in every collective."""
    token, number = np.zeros(1, np.int64), np.zeros(1, np.float32)
    return Pack([Trunk(Prompt("", token, token[None]), [Branch(token, number)])])
