"""The method that CONTRIBUTING.md shows trains, with nothing but its declaration and its line in the registry."""

import re

import numpy as np

from easyr1.config import methods
from easyr1.methods import registry
from tests.support.runs import ROOT


def test_the_example_in_the_guide_learns(project, monkeypatch):
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S)
    exec(source, example := {})
    monkeypatch.setitem(methods.DECLARATIONS, "grpo", example["BestOfNDeclaration"]())  # in place of a new name
    monkeypatch.setitem(registry.METHODS, "best_of_n", example["BestOfN"])
    run = project().train("trainer.max_steps=12", "worker.rollout.n=8")
    rewards = run.series("reward/overall")
    assert len(run.series("actor/cross_entropy")) == 12 and not run.series("actor/pg_loss")
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.1
