"""Reward for the example task: the response names the digit in the picture, and no other number."""

import re
from typing import Any

REWARD_NAME = "digits"
REWARD_TYPE = "sequential"

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
NUMBER = re.compile(rf"\d+(?:\.\d+)?|\b(?:{'|'.join(WORDS)})\b")


def compute_score(reward_input: dict[str, Any]) -> dict[str, float]:
    named = NUMBER.findall(reward_input["response"].lower())
    numbers = [str(WORDS.index(number)) if number in WORDS else number for number in named]
    accuracy = float(numbers == [str(reward_input["ground_truth"]).strip()])
    return {"overall": accuracy, "accuracy": accuracy}
