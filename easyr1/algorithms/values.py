"""Generalised advantage estimation, and the critic's loss."""

import numpy as np
import torch
from torch import Tensor

from easyr1.algorithms.losses import TokenLoss


def gae(rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """Of one episode's sampled tokens, before whitening. The value after the last is zero."""
    advantages = (rewards + gamma * np.r_[values[1:], 0.0] - values).tolist()
    for token in reversed(range(len(advantages) - 1)):
        advantages[token] += gamma * lam * advantages[token + 1]
    return np.array(advantages)


def whitened(episodes: list[np.ndarray]) -> list[np.ndarray]:
    """Over every token of the step."""
    pooled = np.concatenate(episodes)
    mean, scale = pooled.mean(), 1 / np.sqrt(pooled.var(ddof=1) + 1e-8) if len(pooled) > 1 else 0.0
    return [((each - mean) * scale).astype(np.float32) for each in episodes]


def explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    return float(1 - (returns - values).var() / (returns.var() + 1e-5))


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> TokenLoss:
    free = (values - returns).square()
    held = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return TokenLoss(
        torch.maximum(free, held) / 2, {"vf_clipfrac": (held > free).float(), "vpred_mean": values.detach()}
    )
