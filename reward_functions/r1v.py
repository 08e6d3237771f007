"""R1-V style: reasoning in `<think>`, then the answer in `<answer>`. Goes with examples/format_prompt/r1v.jinja."""

import re
from typing import Any

from easyr1.rewards.maths import is_equivalent

REWARD_NAME = "r1v"
REWARD_TYPE = "sequential"
STATELESS = True  # so many processes may run it. Remove this if you add state, a model or calls to a server.

FORMAT = re.compile(r"<think>(?>.*?</think>\s*<answer>).*</answer>", re.DOTALL)
ANSWER = re.compile(r"(?>.*?<answer>)(.*?)</answer>", re.DOTALL)


def answer_in(text: str) -> str:
    """The first answer block, or else the whole text."""
    block = ANSWER.match(text)
    return (block[1] if block else text).strip()


def compute_score(reward_input: dict[str, Any], format_weight: float = 0.5) -> dict[str, float]:
    response, truth = reward_input["response"], answer_in(str(reward_input["ground_truth"]))
    accuracy = float(is_equivalent(answer_in(response), truth))
    formatted = float(FORMAT.fullmatch(response.strip()) is not None)
    overall = (1 - format_weight) * accuracy + format_weight * formatted
    return {"overall": overall, "format": formatted, "accuracy": accuracy}
