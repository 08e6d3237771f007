r"""Maths with the answer in `\boxed{}`, checked by math-verify. Goes with examples/format_prompt/math.jinja."""

import functools
import re
from typing import Any

from math_verify import parse, verify

REWARD_NAME = "math"
REWARD_TYPE = "batch"
STATELESS = True  # so many processes may run it. Remove this if you add state, a model or calls to a server.

# The atomic groups keep the match linear on a response that repeats itself.
FORMAT = re.compile(r"\s*<\s*think\s*>(?>.*?<\s*/\s*think\s*>)(?>.*?\\boxed\{).*\}", re.DOTALL)


def last_boxed(text: str) -> str | None:
    """The content of the text's last box, or None if there is none or its braces do not close."""
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for token in re.finditer(r"\\.|[{}]", rest if found else ""):  # an escaped brace is not a group's
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return rest[: token.start()]
    return None


@functools.lru_cache(maxsize=1024)  # many of a group's answers are the same
def is_equivalent(answer: str, truth: str) -> bool:
    """Whether the two expressions are equal, as text or by math-verify.

    math-verify's timeout is not an `Exception`. It escapes, so that the response counts as a failure and not as wrong.
    """
    answer, truth = (text.replace("\\$", "").strip().strip("$") for text in (answer, truth))
    if answer == truth:
        return bool(answer)
    try:
        gold, given = (parse(f"\\boxed{{{text}}}", raise_on_error=True) for text in (truth, answer))
        return verify(gold, given, raise_on_error=True)
    except Exception:
        return False


def compute_score(reward_inputs: list[dict[str, Any]], format_weight: float = 0.1) -> list[dict[str, float]]:
    scores = []
    for reward_input in reward_inputs:
        response, truth = reward_input["response"], str(reward_input["ground_truth"])
        answer = last_boxed(response)
        accuracy = float(answer is not None and is_equivalent(answer, last_boxed(truth) or truth))
        formatted = float(FORMAT.match(response) is not None)
        overall = (1 - format_weight) * accuracy + format_weight * formatted
        scores.append({"overall": overall, "format": formatted, "accuracy": accuracy})
    return scores
