"""Which groups a step keeps: online filtering, how many draws that will take, and skipping prompts."""

import base64
import math
import random
import zlib
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from easyr1.api.hosted import HostedPlugin
from easyr1.config.schema import Config, SkipTiedConfig
from easyr1.messages import UserError
from easyr1.records import Episode, Group, Task
from easyr1.seeds import derive_seed
from easyr1.training.rollout.generate import Draw

# "low" and "high" are online filtering's. The last two are a row that did not load, and a group without any score.
Verdict = Literal["kept", "low", "high", "unreadable", "unscored"]
_MEMORY = 0.9  # the weight that the earlier steps' counts keep after each step
_MAX_DRAWS_PER_GROUP = 200  # an estimate goes no further, however low the rate
_LONGEST_STREAK = np.iinfo(np.uint8).max


class AcceptedDraws:
    """The draws that a step has accepted, whether it trains on them or not."""

    def __init__(self, config: Config) -> None:
        self.config = config
        # A batch is measured in turns if `train_batch_size` is set, else in groups.
        self.wanted = config.data.train_batch_size or config.data.rollout_batch_size
        self.size = 0
        self.kept: list[Group] = []
        self.scored: list[Group] = []  # of every group only the scores, so that a rejected one's media can go
        self.verdicts: dict[int, Verdict] = {}  # by the draw's number
        self.counts: Counter[Verdict] = Counter()
        self._sizes: dict[int, int] = {}

    @property
    def missing(self) -> int:
        return self.wanted - self.size

    def accept(self, draw: Draw) -> Verdict:
        verdict = self.verdicts[draw.number] = self.judge(draw)
        self.counts[verdict] += 1
        if draw.group is not None:
            scores = [Episode([], episode.scores) for episode in draw.group.episodes]
            self.scored.append(Group(draw.task, scores, size=draw.group.size))
            if verdict == "kept":
                self.kept.append(draw.group)
                self.size += self.size_of(draw)
        return verdict

    def size_of(self, draw: Draw) -> int:
        """How much a scored draw would add to the batch. The sampler asks again at each decision, so it is cached."""
        size = self._sizes.get(draw.number)
        if size is None:
            size = int(self.judge(draw) == "kept")
            if size and draw.group and self.config.data.train_batch_size:
                size = sum(len(episode.turns) for episode in draw.group.episodes)
            self._sizes[draw.number] = size
        return size

    def judge(self, draw: Draw) -> Verdict:
        """Whether a scored draw is kept, or why not. With online filtering, this is DAPO's dynamic sampling."""
        algorithm, group = self.config.algorithm, draw.group
        if group is None:
            return "unreadable"
        if not group.episodes:
            return "unscored"
        if not algorithm.online_filtering:
            return "kept"
        key = algorithm.filter_key
        values = [episode.scores[key] for episode in group.episodes if key in episode.scores]
        if not values:
            raise UserError(
                f"algorithm.filter_key: the reward gave no {key!r} for {group.task.location}. "
                f"Choose one of its scores: {', '.join(group.episodes[0].scores)}."
            )
        mean = math.fsum(values) / len(values)
        if mean <= algorithm.filter_low:
            return "low"
        return "high" if mean >= algorithm.filter_high else "kept"

    def not_full_error(self) -> UserError:
        algorithm, counts = self.config.algorithm, self.counts
        unit = " turns" if self.config.data.train_batch_size else ""
        return UserError(
            f"Only {counts['kept']} of {counts.total()} groups could be kept, and a step needs {self.wanted}{unit}. "
            f"{counts['low']} were all wrong (mean {algorithm.filter_key} at most {algorithm.filter_low}), "
            f"{counts['high']} all right (at least {algorithm.filter_high}), and "
            f"{counts['unreadable'] + counts['unscored']} could not be loaded or scored. Use tasks that the model "
            "sometimes solves, widen the filter, or raise trainer.max_try_make_batch."
        )


@dataclass(frozen=True)
class KeepRate:
    """What is known about the share of groups that are kept: a mean, and how many draws it rests on.

    Before the first step, that is one half, as if from eight draws.
    """

    mean: float = 0.5
    draws: float = 8.0

    def with_counts(self, kept: int, drawn: int) -> "KeepRate":
        total = self.draws + drawn
        return KeepRate((self.mean * self.draws + kept) / total, total)

    def after_step(self, kept: int, drawn: int) -> "KeepRate":
        """Take in a step's counts, and give the earlier ones less weight, since the rate drifts with the policy."""
        if drawn < 2:
            return self
        # A step's last draw is always a kept one. Counting it would overrate the share.
        return KeepRate(self.mean, _MEMORY * self.draws).with_counts(kept - 1, drawn - 1)

    def draws_needed(self, groups: int, confidence: float) -> int:
        """The fewest draws among which this many groups are kept, with at least that probability."""
        if groups <= 0:
            return 0
        # Half a draw of each kind keeps a rate of 0 or 1 from being taken as certain.
        return _quantile(groups, self.mean * self.draws + 0.5, (1 - self.mean) * self.draws + 0.5, confidence)


@lru_cache(maxsize=256)
def _quantile(successes: int, alpha: float, beta: float, probability: float) -> int:
    """A quantile of the trials up to the last of `successes`, at a rate that is Beta(alpha, beta) distributed.

    The failures on the way have the beta negative binomial distribution. Each of its terms follows from the one before.
    """
    kept = np.arange(successes)
    log_no_failure = np.log((alpha + kept) / (alpha + beta + kept)).sum()
    limit = 2 * successes
    while True:
        failures = np.arange(limit)
        ratios = (successes + failures) / (failures + 1) * (beta + failures) / (alpha + beta + successes + failures)
        cumulative = np.exp(log_no_failure + np.r_[0.0, np.log(ratios).cumsum()]).cumsum()
        if cumulative[-1] >= probability or limit >= _MAX_DRAWS_PER_GROUP * successes:
            return successes + int(np.searchsorted(cumulative, probability))
        limit *= 4


class TiedPrompts:
    """For each training row, how many of its latest visits in a row tied. The idea is GRESO's (arXiv 2506.02177)."""

    def __init__(self, settings: SkipTiedConfig, rows: int, seed: int) -> None:
        self.settings, self.seed = settings, seed
        self.streaks = np.zeros(rows, np.uint8)

    def skips(self, row: int, draw_number: int) -> bool:
        """Whether to pass over this visit. The answer depends on the draw's number, so a resumed run repeats it."""
        streak = int(self.streaks[row])
        if streak == 0:
            return False
        chance = max(self.settings.retry_chance**streak, self.settings.min_retry_chance)
        return random.Random(derive_seed(self.seed, "retry", draw_number)).random() >= chance

    def record(self, row: int, tied: bool) -> None:
        self.streaks[row] = min(int(self.streaks[row]) + 1, _LONGEST_STREAK) if tied else 0

    def to_text(self) -> str:
        """The streaks for a checkpoint's JSON: one byte per row, compressed, in base64."""
        return base64.b64encode(zlib.compress(self.streaks.tobytes(), level=1)).decode()

    def load_text(self, text: str) -> None:
        self.streaks = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).copy()


class WeightedRows:
    """Passes over a visit to a row with the chance that a plugin's `row_weight` leaves."""

    def __init__(self, plugin: HostedPlugin, rows: int) -> None:
        self.plugin, self.most_skips = plugin, 100 * rows
        self.skips_in_a_row = 0

    def skips(self, task: Task, draw_number: int, step: int) -> bool:
        """Like `TiedPrompts.skips`, it depends on the draw's number, and not on how often it is asked."""
        chance = random.Random(derive_seed(self.plugin.config.data.seed, "weight", draw_number)).random()
        is_skipped = chance >= self.plugin.row_weight(task, self.plugin.step(step, "row_weight", draw_number))
        self.skips_in_a_row = self.skips_in_a_row + 1 if is_skipped else 0
        if self.skips_in_a_row > self.most_skips:
            raise self.plugin.error("row_weight", "let no row through in 100 epochs. Scale the largest weight to 1")
        return is_skipped
