r"""Maths with the answer in `\boxed{}`. Goes with examples/format_prompt/math.jinja."""

import re
from typing import Any

from easyr1.rewards.answers import last_boxed
from easyr1.rewards.maths import is_equivalent

REWARD_NAME = "math"
REWARD_TYPE = "batch"
STATELESS = True  # so many processes may run it. Remove this if you add state, a model or calls to a server.

# The atomic groups keep the match linear on a response that repeats itself.
FORMAT = re.compile(r"\s*<\s*think\s*>(?>.*?<\s*/\s*think\s*>)(?>.*?\\boxed\{).*\}", re.DOTALL)


def compute_score(reward_inputs: list[dict[str, Any]], format_weight: float = 0.1) -> list[dict[str, float]]:
    scores = []
    for reward_input in reward_inputs:
        response, truth = reward_input["response"], str(reward_input["ground_truth"])
        answer = last_boxed(response)
        accuracy = float(answer is not None and is_equivalent(answer, truth))
        formatted = float(FORMAT.match(response) is not None)
        overall = (1 - format_weight) * accuracy + format_weight * formatted
        scores.append({"overall": overall, "format": formatted, "accuracy": accuracy})
    return scores
