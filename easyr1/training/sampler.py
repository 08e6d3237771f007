"""Collecting a step's groups: draw, generate, score, filter, refill."""

import math
from collections import Counter
from functools import lru_cache
from typing import Any

import numpy as np

from easyr1.config.schema import Config
from easyr1.data.dataset import TaskSet
from easyr1.messages import UserError
from easyr1.records import Episode, Group
from easyr1.rollout.engine import Sampling
from easyr1.tracking.metrics import reward_metrics
from easyr1.training.rollouts import Draw, Rollouts, derive_seed
from easyr1.training.stopwatch import Stopwatch

_MOST_BATCHES_PER_ROUND = 2
_KEEP_RATE_MEMORY = 0.5  # weight of the past in the running keep rate


def training_sampling(config: Config) -> Sampling:
    rollout = config.worker.rollout
    return Sampling(
        config.data.max_response_length, rollout.temperature, rollout.top_p, rollout.top_k, rollout.ignore_eos
    )


@lru_cache(maxsize=4)
def _epoch_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    # The legacy generator, since numpy promises that its stream never changes and checkpoints store a place in it.
    return np.random.RandomState([seed % 2**32, epoch]).permutation(rows)


class Sampler:
    """Draws come from an endless run of epochs, and are accepted in order.

    Those after the one that fills the batch are drawn again in the next step. So what is trained on does not depend
    on the size of the rounds, and the position alone says where to resume.
    """

    def __init__(self, config: Config, tasks: TaskSet, rollouts: Rollouts) -> None:
        self.config, self.tasks, self.rollouts = config, tasks, rollouts
        self.position = 0
        self.keep_rate = 1.0

    def collect(self, step: int, watch: Stopwatch) -> tuple[list[Group], dict[str, float]]:
        wanted, n = self.config.data.rollout_batch_size, self.config.worker.rollout.n
        greedy = self.config.algorithm.adv_estimator == "remax"
        kept: list[Group] = []
        scored: list[Group] = []  # of rejected groups only the scores, so that their media can go
        verdicts: Counter[str] = Counter()
        while len(kept) < wanted:
            draws = self._next_round(wanted - len(kept), verdicts)
            groups = self.rollouts.run(draws, n, training_sampling(self.config), step, watch, greedy)
            for group in groups:
                if len(kept) == wanted:
                    break
                self.position += 1
                verdicts[verdict := self._judge(group)] += 1
                if group is not None:
                    scored.append(Group(group.task, [Episode([], episode.scores) for episode in group.episodes]))
                    if verdict == "kept":
                        kept.append(group)
                    else:
                        self.rollouts.dump(step, "filtered", [group])
        metrics = reward_metrics(scored) | {
            "rollout/failed_rows": verdicts["unreadable"],
            "rollout/failed_rewards": sum(n - len(group.episodes) for group in scored),
        }
        if self.config.algorithm.online_filtering:
            metrics["rollout/filter_keep_rate"] = rate = wanted / verdicts.total()
            self.keep_rate = _KEEP_RATE_MEMORY * self.keep_rate + (1 - _KEEP_RATE_MEMORY) * rate
        return kept, metrics

    def prefetch(self) -> None:
        """Decode the next step's first round while this one trains."""
        draws = self._next_round(self.config.data.rollout_batch_size, Counter())
        self.rollouts.workers.prefetch([draw.task for draw in draws])

    def _next_round(self, missing: int, verdicts: Counter[str]) -> list[Draw]:
        """As many draws as should fill the batch, judging by the running keep rate and this step's so far."""
        data, tries = self.config.data, self.config.trainer.max_try_make_batch
        left = tries * data.rollout_batch_size - verdicts.total() if tries > 0 else math.inf
        if left <= 0:
            raise UserError(self._why_not_full(verdicts))
        rate = (self.keep_rate * data.rollout_batch_size + verdicts["kept"]) / (
            data.rollout_batch_size + verdicts.total()
        )
        if not self.config.algorithm.online_filtering:
            rate = 1.0
        most = data.mini_rollout_batch_size or _MOST_BATCHES_PER_ROUND * data.rollout_batch_size
        return [self._draw(self.position + ahead) for ahead in range(int(min(math.ceil(missing / rate), most, left)))]

    def _draw(self, number: int) -> Draw:
        epoch, index = divmod(number, len(self.tasks))
        if self.config.data.shuffle:
            index = int(_epoch_order(len(self.tasks), self.config.data.seed, epoch)[index])
        task = self.tasks[index]
        return Draw(task, derive_seed(self.config.worker.rollout.seed, number, task.id))

    def _judge(self, group: Group | None) -> str:
        algorithm = self.config.algorithm
        if group is None or not group.episodes:
            return "unreadable" if group is None else "unscored"
        if not algorithm.online_filtering:
            return "kept"
        values = [each.scores[algorithm.filter_key] for each in group.episodes if algorithm.filter_key in each.scores]
        if not values:
            raise UserError(
                f"algorithm.filter_key: the reward gave no {algorithm.filter_key!r} for {group.task.location}. "
                f"Choose one of its scores: {', '.join(group.episodes[0].scores)}."
            )
        mean = math.fsum(values) / len(values)
        return "low" if mean <= algorithm.filter_low else "high" if mean >= algorithm.filter_high else "kept"

    def _why_not_full(self, verdicts: Counter[str]) -> str:
        algorithm = self.config.algorithm
        return (
            f"Only {verdicts['kept']} of {verdicts.total()} groups could be kept, and a step needs "
            f"{self.config.data.rollout_batch_size}. {verdicts['low']} were all wrong (mean {algorithm.filter_key} at "
            f"most {algorithm.filter_low}), {verdicts['high']} all right (at least {algorithm.filter_high}), and "
            f"{verdicts['unreadable'] + verdicts['unscored']} could not be loaded or scored. Use tasks that the model "
            "sometimes solves, widen the filter, or raise trainer.max_try_make_batch."
        )

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "keep_rate": self.keep_rate}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position, self.keep_rate = state["position"], state["keep_rate"]
