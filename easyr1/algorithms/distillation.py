"""Learning from a teacher's log-probs of the student's own tokens."""

import numpy as np
import torch
from torch import Tensor

from easyr1.algorithms.losses import TokenLoss
from easyr1.config.schema import RlsdConfig


def rlsd_share(config: RlsdConfig, step: int) -> float:
    """RLSD's lambda. Steps count from 1."""
    return config.rlsd_lambda * (max(0.0, 1 - step / config.warmdown_steps) if config.warmdown_steps else 1.0)


def reweighted(advantages: np.ndarray, teacher_gap: np.ndarray, share: float, clip: float) -> np.ndarray:
    """RLSD: more credit for tokens that the teacher favours, and more blame for the others. The sign stays."""
    weights = np.exp((np.sign(advantages) * teacher_gap).clip(max=1)).clip(1 - clip, 1 + clip)
    return (advantages * (1 - share + share * weights)).astype(np.float32)


def gated_distillation(log_probs: Tensor, teacher_log_probs: Tensor, gate_beta: float) -> TokenLoss:
    """SDAR: raises each sampled token, by as much as the teacher approves of it."""
    gap = teacher_log_probs - log_probs
    gate = torch.sigmoid(gate_beta * gap.detach())
    loss = gate * gap
    metrics = {"loss": loss, "gate_mean": gate, "gate_active_ratio": (gate > 0.5).float(), "teacher_gap_mean": gap}
    return TokenLoss(loss, {f"sdar/{name}": values.detach() for name, values in metrics.items()})
