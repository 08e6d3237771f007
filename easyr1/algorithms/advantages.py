"""Advantage estimators: a step's rewards in, one advantage per response token out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from easyr1.config.checks import NEED_A_GROUP
from easyr1.config.schema import AlgorithmConfig, Config, MultiStepConfig
from easyr1.messages import UserError
from easyr1.plugins import Script
from easyr1.records import Group

EPSILON = 1e-6

Advantages = list[list[np.ndarray]]  # [group][response] float32 [tokens]


class TurnFacts(NamedTuple):
    """What an estimator is told about one of an agent's turns."""

    tokens: int
    valid: bool


@dataclass(frozen=True, eq=False)
class GroupRewards:
    """A group as an estimator sees it. Users' estimators receive these, so the fields are public."""

    token_rewards: list[np.ndarray]  # [response][tokens]: the score on the last token, less any KL penalty
    row: dict[str, Any]
    has_video: bool = False
    greedy_reward: float | None = None
    turns: list[list[TurnFacts]] = field(default_factory=list)  # [response][turns]: an agent's response has several

    @property
    def rewards(self) -> np.ndarray:
        """float64 [responses]: each response's total."""
        return np.array([tokens.sum(dtype=np.float64) for tokens in self.token_rewards])


class Estimator:
    """Turns rewards into advantages. It is called once per step, with all of the step's groups."""

    def __call__(self, groups: list[GroupRewards]) -> Advantages:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up a JSON copy of `state_dict()`. Another estimator's state is ignored."""


def grpo(rewards: np.ndarray) -> np.ndarray:
    """Standardise within the group (DeepSeekMath, arXiv 2402.03300). Like the next three: [responses] to the same."""
    return dr_grpo(rewards) / (rewards.std(ddof=1) + EPSILON)


def dr_grpo(rewards: np.ndarray) -> np.ndarray:
    """Subtract the group's mean, and do not scale (Dr. GRPO, arXiv 2503.20783)."""
    return rewards - rewards.mean()


def rloo(rewards: np.ndarray) -> np.ndarray:
    """Subtract the mean of the other responses (RLOO, arXiv 2402.14740)."""
    return rewards - (rewards.sum() - rewards) / (len(rewards) - 1)


def grpo_passk(rewards: np.ndarray) -> np.ndarray:
    """Credit only the best response, by its lead over the second (pass@k training, arXiv 2503.19595)."""
    return (rewards - np.sort(rewards)[-2]).clip(min=0) / (rewards.std(ddof=1) + EPSILON)


class GroupRelative(Estimator):
    """Compares each response with the rest of its group."""

    def __init__(self, rule: Callable[[np.ndarray], np.ndarray]) -> None:
        self.rule = rule

    def __call__(self, groups: list[GroupRewards]) -> Advantages:
        return [_on_every_token(group, 0.0 if tied(group.rewards) else self.rule(group.rewards)) for group in groups]


class MultiStepGrpo(Estimator):
    """GRPO over episodes, which have one vote each whatever their length, or over their turns."""

    def __init__(self, config: MultiStepConfig) -> None:
        self.config = config

    def __call__(self, groups: list[GroupRewards]) -> Advantages:
        return [self._of_group(group) for group in groups]

    def _of_group(self, group: GroupRewards) -> list[np.ndarray]:
        counts = np.array([len(turns) for turns in group.turns])
        costs = [
            self.config.invalid_action_penalty * np.array([not turn.valid for turn in turns]) for turns in group.turns
        ]
        if self.config.baseline == "turn":
            per_turn = self._standardised(group.rewards.repeat(counts) - np.concatenate(costs))
        else:
            per_turn = self._standardised(group.rewards - [cost.sum() for cost in costs]).repeat(counts)
        if self.config.enable_step_norm:
            per_turn = per_turn / counts.repeat(counts)
        episodes = zip(np.split(per_turn.astype(np.float32), counts.cumsum()[:-1]), group.turns, strict=True)
        return [values.repeat([turn.tokens for turn in turns]) for values, turns in episodes]

    @staticmethod
    def _standardised(scores: np.ndarray) -> np.ndarray:
        # A score whose group has otherwise failed has no baseline, and teaches nothing.
        return np.zeros_like(scores) if tied(scores) else grpo(scores)


class EmaGrpo(Estimator):
    """Scales by a running deviation per kind of task, so none dominates a mix (OneThinker, arXiv 2512.03043)."""

    DECAY, LEAST_DEVIATION, LARGEST_ADVANTAGE = 0.99, 1e-3, 5.0

    def __init__(self) -> None:
        self.moments: dict[str, np.ndarray] = {}  # kind -> [mean R, mean R^2]

    def __call__(self, groups: list[GroupRewards]) -> Advantages:
        kinds = [_kind_of_task(group) for group in groups]
        for kind in dict.fromkeys(kinds):
            rewards = np.concatenate([group.rewards for group, own in zip(groups, kinds, strict=True) if own == kind])
            fresh = np.array([rewards.mean(), np.square(rewards).mean()])
            self.moments[kind] = fresh + self.DECAY * (self.moments.get(kind, fresh) - fresh)
        return [
            _on_every_token(group, self._scale(group.rewards, kind)) for group, kind in zip(groups, kinds, strict=True)
        ]

    def _scale(self, rewards: np.ndarray, kind: str) -> np.ndarray | float:
        if tied(rewards):
            return 0.0
        mean, mean_square = self.moments[kind]
        deviation = max(np.sqrt(max(mean_square - mean**2, 0.0)), self.LEAST_DEVIATION)
        advantages = dr_grpo(rewards) / (deviation + EPSILON)
        if np.abs(advantages).max() > self.LARGEST_ADVANTAGE:
            return dr_grpo(rewards) / (rewards.std() + EPSILON)
        return advantages

    def state_dict(self) -> dict[str, Any]:
        return {"moments": {kind: moments.tolist() for kind, moments in self.moments.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.moments = {kind: np.array(moments) for kind, moments in state.get("moments", {}).items()}


class ReMax(Estimator):
    """Compares each response with a greedy one (ReMax, arXiv 2310.10505). If that has no score, the advantage is 0."""

    def __call__(self, groups: list[GroupRewards]) -> Advantages:
        return [_on_every_token(group, self._above_greedy(group)) for group in groups]

    @staticmethod
    def _above_greedy(group: GroupRewards) -> np.ndarray | float:
        if group.greedy_reward is None:
            return 0.0
        # Rounded as the sampled scores were, so that an equal score gives exactly zero.
        return group.rewards - group.token_rewards[0].dtype.type(group.greedy_reward)


class ReinforcePlusPlus(Estimator):
    """Discounted returns, whitened over every response token of the step (REINFORCE++, arXiv 2501.03262)."""

    def __init__(self, gamma: float) -> None:
        self.gamma = gamma

    def __call__(self, groups: list[GroupRewards]) -> Advantages:
        if not groups:
            return []
        returns = [[self._returns(tokens) for tokens in group.token_rewards] for group in groups]
        return whiten(returns)

    def _returns(self, rewards: np.ndarray) -> np.ndarray:
        backwards = accumulate(rewards[::-1].tolist(), lambda later, now: now + self.gamma * later)
        return np.fromiter(backwards, np.float64)[::-1]


class UserEstimator(Estimator):
    """A user's `fn(groups)`, which gives each response a number, or an array with one number per token."""

    def __init__(self, spec: str) -> None:
        self.name = f"algorithm.adv_estimator ({spec})"
        self.function: Any = Script.read(spec, "algorithm.adv_estimator").load()

    def __call__(self, groups: list[GroupRewards]) -> Advantages:
        result = self._sized(self.function(groups), len(groups), "one entry per group")
        return [self._checked(group, entry) for group, entry in zip(groups, result, strict=True)]

    def _checked(self, group: GroupRewards, entry: Any) -> list[np.ndarray]:
        values = self._sized(entry, len(group.token_rewards), "one advantage per response of a group")
        advantages = []
        for tokens, value in zip(group.token_rewards, values, strict=True):
            try:
                array = np.asarray(value, dtype=np.float32)
            except (TypeError, ValueError):
                array = None
            if array is None or array.shape not in ((), tokens.shape) or not np.isfinite(array).all():
                raise UserError(
                    f"{self.name} gave {value!r:.80} for a response of {len(tokens)} tokens. "
                    "Return a finite number, or an array with one finite number per token."
                )
            advantages.append(np.full(len(tokens), array, dtype=np.float32))
        return advantages

    def _sized(self, result: Any, expected: int, what: str) -> list[Any]:
        if not np.iterable(result) or isinstance(result, str | dict):
            raise UserError(f"{self.name} must return {what}, in a list, but gave {result!r:.80}.")
        if len(items := list(result)) != expected:
            raise UserError(f"{self.name} must return {what}: expected {expected}, got {len(items)}.")
        return items

    def state_dict(self) -> dict[str, Any]:
        return {"user": self.function.state_dict()} if hasattr(self.function, "state_dict") else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "user" in state and hasattr(self.function, "load_state_dict"):
            self.function.load_state_dict(state["user"])


def make_estimator(config: AlgorithmConfig) -> Estimator:
    """The estimator that `algorithm.adv_estimator` names. Those that need a critic are methods of their own."""
    built_in = {
        **{rule.__name__: GroupRelative(rule) for rule in (grpo, dr_grpo, grpo_passk, rloo)},
        "ema_grpo": EmaGrpo(),
        "multi_step_grpo": MultiStepGrpo(config.multi_step),
        "remax": ReMax(),
        "reinforce_plus_plus": ReinforcePlusPlus(config.gamma),
    }
    return built_in.get(config.adv_estimator) or UserEstimator(config.adv_estimator)


def needs_greedy_response(config: AlgorithmConfig) -> bool:
    """Whether each group needs one more, greedy, response as its baseline."""
    return config.adv_estimator == "remax"


def whiten(groups: Advantages) -> Advantages:
    """Shift and scale to mean 0 and variance 1 over every token of the step. Equal values all become 0."""
    pooled = np.concatenate([tokens for group in groups for tokens in group])
    mean = pooled.mean()
    scale = 0.0 if tied(pooled) else 1 / np.sqrt(pooled.var(ddof=1) + 1e-8)
    return [[((tokens - mean) * scale).astype(np.float32) for tokens in group] for group in groups]


def ties_but_for_kl(config: Config, group: Group) -> bool:
    """Whether a group's scores tie, so that any advantage it has comes from the KL penalty and not from the task."""
    algorithm = config.algorithm
    kl_in_reward = config.uses_kl and not algorithm.use_kl_loss
    if not kl_in_reward or algorithm.adv_estimator not in (*NEED_A_GROUP, "remax"):
        return False
    penalty = algorithm.multi_step.invalid_action_penalty if algorithm.adv_estimator == "multi_step_grpo" else 0.0
    scores = [episode.reward - penalty * sum(not turn.valid for turn in episode.turns) for episode in group.episodes]
    if group.greedy_reward is not None:
        scores.append(group.greedy_reward)
    return tied(np.array(scores))


def tied(rewards: np.ndarray) -> bool:
    """Whether all are equal but for rounding, as 0.1 + 0.2 and 0.3 are. A lone response ties with itself."""
    return len(rewards) < 2 or bool(np.ptp(rewards) <= 1e-12 * np.abs(rewards).max())


def _on_every_token(group: GroupRewards, advantages: np.ndarray | float) -> list[np.ndarray]:
    """Repeat each response's advantage for all of its tokens."""
    values = np.broadcast_to(advantages, len(group.token_rewards))
    return [np.full(len(tokens), value, np.float32) for tokens, value in zip(group.token_rewards, values, strict=True)]


def _kind_of_task(group: GroupRewards) -> str:
    kind = str(group.row.get("problem_type") or "")
    return f"segmentation/{'video' if group.has_video else 'image'}" if kind == "segmentation" else kind
