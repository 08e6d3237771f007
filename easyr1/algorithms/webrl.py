"""WebRL's advantage, loss and replay filter. Its unit is a whole action, which is one turn."""

import numpy as np

from easyr1.algorithms.losses import LossInputs, TokenLoss


def step_advantages(values: np.ndarray, outcome: float, lam: float) -> np.ndarray:
    """`values` is the success probability before each step of a trajectory."""
    return lam * np.r_[values[1:], outcome] + (1 - lam) * outcome - values


def regression_loss(inputs: LossInputs, beta: float) -> TokenLoss:
    """Every token carries its action's loss, so the mean over each action's mean is the paper's."""
    log_ratio = inputs.sequence_mean(inputs.log_ratio) * inputs.sequence_lengths[inputs.sequence_index]
    return TokenLoss((beta * log_ratio - inputs.advantages).square())


def worth_replaying(log_probs: np.ndarray, low: float, high: float) -> bool:
    """Neither out of the actor's reach nor already mastered."""
    return bool(low < np.exp(log_probs.mean()) <= high)
