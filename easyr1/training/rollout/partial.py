"""Partial rollouts: a step trains on the groups that finish first, and the others go on under the next weights.

The idea is from Kimi k1.5 (arXiv 2501.12599) and APRIL (arXiv 2509.18521).
"""

import dataclasses
import itertools
import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from easyr1.api.hosted import HostedPlugin
from easyr1.checkpoint.state import SamplerState
from easyr1.config.schema import Config
from easyr1.data.dataset import TaskSet
from easyr1.files import require_version
from easyr1.messages import UserError
from easyr1.methods.protocol import FileWriter
from easyr1.models.prompt_format import PromptFormat
from easyr1.records import FinishReason, Metrics, Prompt
from easyr1.tracking.files import plain
from easyr1.training.rollout.generate import Draw, PartialResponse
from easyr1.training.rollout.keep import AcceptedDraws
from easyr1.training.rollout.runner import RolloutRunner, RolloutStream
from easyr1.training.rollout.sampler import POSSIBLY, PROBABLY, Sampler

FILE = "paused_rollouts.npz"  # in a checkpoint: the unfinished groups
VERSION = 1
_FINISH_REASONS: list[FinishReason | None] = [None, "stop", "length"]  # stored as their index


class PausedGroup(NamedTuple):
    number: int  # of its draw, from which its row and its seed follow
    prompt_hash: int
    responses: tuple[PartialResponse, ...]


def prompt_hash(prompt: Prompt) -> int:
    """A hash of a prompt's tokens and pixels, which tells whether stored tokens still continue it."""
    id_bytes, digests = prompt.content
    return xxhash.xxh3_64_intdigest(id_bytes + " ".join(digests).encode())


def write_paused(groups: list[PausedGroup], checkpoint: Path) -> None:
    responses = [response for group in groups for response in group.responses]
    nothing = PartialResponse()  # it gives the arrays their dtypes if there is no response
    np.savez(
        checkpoint / FILE,
        version=VERSION,
        # [groups]
        numbers=np.array([group.number for group in groups], np.int64),
        prompt_hashes=np.array([group.prompt_hash for group in groups], np.uint64),
        # [responses]: every group has as many
        lengths=np.array([len(response.ids) for response in responses], np.int64),
        finish_reasons=np.array([_FINISH_REASONS.index(response.finish_reason) for response in responses], np.int8),
        # [tokens]
        ids=np.concatenate([response.ids for response in [nothing, *responses]]),
        log_probs=np.concatenate([response.log_probs for response in [nothing, *responses]]),
        steps=np.concatenate([response.steps for response in [nothing, *responses]]),
    )


def read_paused(checkpoint: Path) -> list[PausedGroup]:
    with np.load(checkpoint / FILE, allow_pickle=False) as file:
        stored = dict(file)
    require_version(int(stored["version"]), VERSION, checkpoint / FILE)
    responses, start = [], 0
    for length, reason in zip(stored["lengths"], stored["finish_reasons"], strict=True):
        tokens = slice(start, start + length)
        arrays = stored["ids"][tokens], stored["log_probs"][tokens], stored["steps"][tokens]
        responses.append(PartialResponse(*arrays, _FINISH_REASONS[reason]))
        start += length
    size = len(responses) // max(len(stored["numbers"]), 1)
    return [
        PausedGroup(int(number), int(digest), tuple(responses[index * size : (index + 1) * size]))
        for index, (number, digest) in enumerate(zip(stored["numbers"], stored["prompt_hashes"], strict=True))
    ]


def require_continuable(config: Config, prompt_format: PromptFormat) -> None:
    """Refuse partial rollouts for a model whose prompts can only be built from text."""
    if config.algorithm.partial_rollout.enable and not config.trainer.val_only and not prompt_format.can_extend:
        raise UserError(
            "algorithm.partial_rollout.enable: this model's processor builds its inputs from text, so a response "
            "cannot go on from the tokens that it has sampled. Unset it."
        )


class PartialSampler(Sampler):
    """More groups are in flight than a step needs, so that it can end without waiting for its longest response.

    No draw is dropped for being slow, so long answers are trained on as often as short ones, only later. A draw that
    has reached `max_age` is waited for.
    """

    def __init__(
        self, tasks: TaskSet, rollouts: RolloutRunner, total_steps: int, plugin: HostedPlugin | None = None
    ) -> None:
        super().__init__(tasks, rollouts, total_steps, plugin)
        self.settings = self.config.algorithm.partial_rollout
        self._stored: list[PausedGroup] = []  # from a checkpoint, until their prompts have been decoded again
        self._has_file = False

    def _fill(self, stream: RolloutStream, accepted: AcceptedDraws, step: int) -> Metrics:
        self._take_up_stored()
        aborted_tokens = self._restart_overage(step)
        due = [draw for draw in self.carried if self._age(draw, step) == self.settings.max_age]
        upcoming = self._upcoming()
        window: list[Draw] = []  # started and not yet accepted, oldest first
        started = 0
        while True:
            in_flight = max(self._in_flight(), len(self.carried))
            wanted = max(in_flight - started, self._shortfall(window, accepted, PROBABLY))
            draws = list(itertools.islice(upcoming, self._may_start(wanted, started, stream)))
            if draws:
                stream.submit(draws)
                window += draws
                started += len(draws)
                self.position = max(self.position, draws[-1].number + 1)
                continue  # a row that could not be loaded is replaced at once
            if all(draw.is_scored for draw in window):
                for draw in window:
                    self._accept(draw, accepted, step)
                raise accepted.not_full_error()

            while stream.busy and not stream.advance():
                pass
            generated = [draw for draw in window if draw.is_generated]
            if not stream.busy or (
                all(draw.is_generated for draw in due) and self._shortfall(generated, accepted, POSSIBLY) <= 0
            ):
                stream.wait_for_scores(generated)
                if sum(accepted.size_of(draw) for draw in generated) >= accepted.missing:
                    break

        for draw in sorted(generated, key=lambda draw: (-self._age(draw, step), draw.number)):
            if accepted.missing > 0 or not accepted.size_of(draw):  # a rejected group need not be carried
                self._accept(draw, accepted, step)
        unstarted = self.carried[started:]
        rest = [draw for draw in window if draw.number not in accepted.verdicts]
        stream.abort(rest)
        # Their groups are built and scored again, since the reward is told the step.
        self.carried = [Draw(draw.number, draw.task, draw.seed, draw.prompt, draw.responses) for draw in rest]
        self.carried += unstarted
        return self._metrics(accepted, step) | {"perf/aborted_tokens": aborted_tokens}

    def _in_flight(self) -> int:
        """How many draws a step begins with, the carried ones among them."""
        return math.ceil(self.settings.oversampling * self._shortfall([], AcceptedDraws(self.config), PROBABLY))

    def _prefetch_count(self) -> int:
        return max(self._in_flight(), len(self.carried))

    @staticmethod
    def _age(draw: Draw, step: int) -> int:
        first_step = draw.first_step
        return 0 if first_step is None else step - first_step

    def _restart_overage(self, step: int) -> int:
        """Drop the tokens of draws past the age limit, and return how many there were. The draws begin again.

        It happens only if more groups came of age at once than a batch holds.
        """
        tokens = 0
        for draw in self.carried:
            if self._age(draw, step) > self.settings.max_age:
                tokens += sum(len(response.ids) for response in draw.responses)
                draw.responses = []
        return tokens

    def _metrics(self, accepted: AcceptedDraws, step: int) -> Metrics:
        turns = [turn for group in accepted.kept for episode in group.episodes for turn in episode.turns]
        ages = step - np.concatenate([np.asarray(turn.sampled_in_steps) for turn in turns])  # [tokens]
        return {
            "rollout/staleness_mean": float(ages.mean()),
            "rollout/staleness_max": int(ages.max()),
            "rollout/carried_groups": len(self.carried),
            "rollout/carried_tokens": sum(len(response.ids) for draw in self.carried for response in draw.responses),
        }

    def _take_up_stored(self) -> None:
        """Give the carried draws their stored tokens, where their prompts are still the same."""
        stored, self._stored = {group.number: group for group in self._stored}, []
        draws = [draw for draw in self.carried if draw.number in stored]
        self.rollouts.load_prompts(draws)
        for draw in draws:
            if draw.prompt and prompt_hash(draw.prompt) == stored[draw.number].prompt_hash:
                draw.responses = list(stored[draw.number].responses)

    def state_dict(self) -> SamplerState:
        return super().state_dict() | {"paused_with": plain(dataclasses.asdict(self.spec))}

    def load_state_dict(self, state: SamplerState) -> None:
        super().load_state_dict(state)
        # Tokens that were sampled with another n, temperature or length limit are of no use. Their draws begin again.
        self._has_file = state["paused_with"] == plain(dataclasses.asdict(self.spec))

    def file_writers(self) -> list[FileWriter]:
        paused = [
            PausedGroup(draw.number, prompt_hash(draw.prompt), tuple(draw.responses))
            for draw in self.carried
            if draw.prompt and draw.first_step is not None
        ]
        return [partial(write_paused, self._stored or paused)]

    def read_files(self, checkpoint: Path) -> None:
        self._stored = read_paused(checkpoint) if self._has_file else []
