"""The learning rate. It depends on the step alone, so a resumed run needs no state for it."""

import math

from easyr1.config.schema import OptimConfig


def learning_rate(optim: OptimConfig, step: int, total_steps: int) -> float:
    """The rate for every update of rollout step `step`, counted from 1. A warm-up starts at zero."""
    done = step - 1
    warmup = int(optim.lr_warmup_ratio * total_steps) if optim.lr_warmup_steps is None else optim.lr_warmup_steps
    if done < warmup:
        return optim.lr * done / warmup
    if optim.lr_scheduler_type == "constant":
        return optim.lr
    progress = min((done - warmup) / max(total_steps - warmup, 1), 1.0)
    floor = optim.min_lr_ratio or 0.0
    return optim.lr * (floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2)
