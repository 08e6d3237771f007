"""The response names the right number, and no other. Edit this for your task, and try it with `easyr1 check`."""

import re
from typing import Any

REWARD_TYPE = "sequential"  # one response per call. With "batch", a list comes in and a list goes out.

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
NUMBER = re.compile(rf"\d+(?:\.\d+)?|\b(?:{'|'.join(WORDS)})\b")


def compute_score(reward_input: dict[str, Any]) -> dict[str, float]:
    """The input also has `prompt`, `row` and `response_length`. `overall` is trained on, and every score is logged."""
    named = NUMBER.findall(reward_input["response"].lower())
    numbers = [str(WORDS.index(number)) if number in WORDS else number for number in named]
    accuracy = float(numbers == [reward_input["ground_truth"].strip()])
    return {"overall": accuracy, "accuracy": accuracy}
