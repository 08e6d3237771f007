"""DAPO (arXiv:2503.14476): +1 or -1 for the last `Answer:` line, and a penalty that grows near the length limit.

Goes with examples/format_prompt/dapo.jinja. Filter on `accuracy_normalized`, which is 0 or 1.
"""

import re
from typing import Any

from easyr1.rewards.maths import is_equivalent

REWARD_NAME = "dapo"
REWARD_TYPE = "batch"
STATELESS = True  # so many processes may run it. Remove this if you add state, a model or calls to a server.

ANSWER_LINE = re.compile(r"answer[\s*]*+:[\s*]*+(.+)", re.IGNORECASE)
TAIL_CHARACTERS = 300  # the answer line must be within this many of the response's end


def length_penalty(length: int, limit: int, buffer: int) -> float:
    """0 up to `limit - buffer` tokens, falling evenly to -1 at the limit."""
    excess = length - (limit - buffer)
    return 0.0 if excess <= 0 else -excess / max(buffer, excess)


def compute_score(
    reward_inputs: list[dict[str, Any]],
    max_response_length: int,
    overlong_buffer_length: int,
    overlong_penalty_factor: float = 1.0,
) -> list[dict[str, float]]:
    scores = []
    for reward_input in reward_inputs:
        answers = ANSWER_LINE.findall(reward_input["response"][-TAIL_CHARACTERS:])
        is_correct = bool(answers) and is_equivalent(answers[-1], str(reward_input["ground_truth"]))
        accuracy = 1.0 if is_correct else -1.0
        overlong = length_penalty(reward_input["response_length"], max_response_length, overlong_buffer_length)
        overall = accuracy + overlong_penalty_factor * overlong
        scores.append(
            {"overall": overall, "accuracy": accuracy, "overlong": overlong, "accuracy_normalized": float(is_correct)}
        )
    return scores
