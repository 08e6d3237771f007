"""The CPU time that the shipped math reward takes for a Geometry3K step's responses."""

import random
import time
from pathlib import Path

from easyr1.plugins import Script

SCRIPT = Path(__file__).resolve().parents[3] / "reward_functions/math.py"
# Geometry3K's forms of answer: as its table spaces them, as a model writes them, and how often each is drawn.
_FORMS = [
    ("{a}", "{a}", 5),
    ("{a}", r"{a}^\circ", 3),
    ("{a}.{b}", "{a}.{b}", 4),
    (r"{b} \sqrt {{ {a} }}", r"{b}\sqrt{{{a}}}", 2),
    (r"\frac {{ {a} }} {{ {b} }}", r"\frac{{{a}}}{{{b}}}", 1),
    (r"{a} \pi", r"{a}\pi", 1),
]
_THOUGHT = r"The angles of triangle $ABC$ add up to $180^\circ$, so $x = \frac{180 - 2y}{3}$. " * 11  # ~330 tokens


def group_inputs(row: int, n: int) -> list[dict]:
    """A made-up group. 40% of responses are right, 30% make the row's typical mistake, and the rest their own."""
    rng = random.Random(row)
    [(stored, written, _)] = rng.choices(_FORMS, [weight for *_, weight in _FORMS])
    right, typical, *others = ({"a": rng.randint(2, 360), "b": rng.randint(2, 9)} for _ in range(2 + n))
    answers = [written.format(**rng.choices([right, typical, own], [4, 3, 3])[0]) for own in others]
    truth = stored.format(**right)
    return [{"response": rf"<think>{_THOUGHT}</think> \boxed{{{each}}}", "ground_truth": truth} for each in answers]


def group_seconds(groups: int, n: int) -> list[float]:
    """Each group's CPU seconds, in a process that has warmed up. No group gains from another's verdicts."""
    plugin = Script.read(f"{SCRIPT}:compute_score", "reward")
    score, verdicts, seconds = plugin.load(), plugin.module().is_equivalent, []
    for row in range(-32, groups):
        inputs = group_inputs(row % 2**20, n)
        verdicts.cache_clear()
        began = time.process_time()
        score(inputs)
        seconds.append(time.process_time() - began)
    return seconds[-groups:]
