import pytest

from easyr1.config.schema import OptimConfig
from easyr1.learner.optimizer import learning_rate


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [2, 2, 2, 2, 2, 2]),
        ({"lr_warmup_ratio": 0.45}, [0, 1, 2, 2, 2, 2]),
        ({"lr_warmup_ratio": 0.45, "lr_warmup_steps": 4}, [0, 0.5, 1, 1.5, 2, 2]),
        ({"lr_warmup_ratio": 0.45, "lr_warmup_steps": 0}, [2, 2, 2, 2, 2, 2]),
        ({"lr_scheduler_type": "cosine"}, [2, 1.866, 1.5, 1, 0.5, 0.134]),
        ({"lr_scheduler_type": "cosine", "lr_warmup_steps": 3, "min_lr_ratio": 0.5}, [0, 0.667, 1.333, 2, 1.75, 1.25]),
    ],
)
def test_worked_values(keys, expected):
    rates = [learning_rate(OptimConfig(lr=2, **keys), step, 6) for step in range(1, 7)]
    assert rates == pytest.approx(expected, abs=1e-3)


def test_the_cosine_does_not_rise_again_past_the_end():
    assert learning_rate(OptimConfig(lr=2, lr_scheduler_type="cosine", min_lr_ratio=0.25), 12, 6) == pytest.approx(0.5)
