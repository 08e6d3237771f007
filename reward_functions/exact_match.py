r"""Short text answers, compared without regard to case, spacing, quotes, articles and closing punctuation.

The answer is the last `<answer>` block or `\boxed{}`, or else the whole response. A list as ground truth accepts any of
its items, and a letter accepts that option however it is written.
"""

import ast
import contextlib
import re
import unicodedata
from typing import Any

from easyr1.rewards.answers import chosen_option, last_boxed, without_lead_in

REWARD_NAME = "exact_match"
REWARD_TYPE = "sequential"


def normalise(text: str) -> str:
    """The text in the form in which answers are compared."""
    text = unicodedata.normalize("NFKC", text).casefold()
    text = " ".join(text.split())
    bare = text.lstrip(" \"'`*“").rstrip(" \"'`*”.,;:!?。")  # a leading sign or point is part of a number
    return re.sub("^(a|an|the) ", "", bare) or text  # a lone "A" stays: it may be an option


def accepted_answers(truth: Any) -> list[str]:
    """The truth's items. A CSV holds a list as text, which counts as one unless it has numbers, as a box does."""
    if isinstance(truth, list):
        return [str(item) for item in truth]
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        items = ast.literal_eval(truth) if truth.startswith("[") else None
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return [truth, *items]
    return [truth]


def is_match(answer: str, truth: str) -> bool:
    if normalise(truth) in (normalise(answer), normalise(without_lead_in(answer))):
        return True
    return bool(re.fullmatch(r"[A-J]|\([A-J]\)", truth.strip())) and chosen_option(answer) == chosen_option(truth)


def compute_score(reward_input: dict[str, Any]) -> dict[str, float]:
    response, truth = reward_input["response"], reward_input["ground_truth"]
    answer = response.rpartition("<answer>")[2].partition("</answer>")[0]
    answer = re.sub(r"\\text\{([^{}]*)\}", r"\1", last_boxed(answer) or answer)
    accepted = accepted_answers(truth if isinstance(truth, list) else str(truth))
    accuracy = float(any(is_match(answer, item) for item in accepted))
    return {"overall": accuracy, "accuracy": accuracy}
