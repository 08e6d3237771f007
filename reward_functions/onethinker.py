"""OneThinker's rewards for image and video tasks. Goes with examples/format_prompt/onethinker.jinja.

    overall = (1 - format_weight) accuracy + format_weight format + structure_reward

A malformed prediction scores 0. A malformed ground truth raises, so that the row is named and counted.
"""

import contextlib
import itertools
import json
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

from math_verify import parse, verify
from mathruler.grader import grade_answer
from rouge_score.rouge_scorer import RougeScorer

REWARD_NAME = "onethinker"
REWARD_TYPE = "batch"

TAG = re.compile(r"<\s*+(/?)\s*+(think|answer)\s*+>")
FORMAT = re.compile(r"<think>.*</think>\s*<answer>.*</answer>", re.DOTALL)
ANSWER = re.compile(r"(?>.*?<answer>)(.*?)</answer>", re.DOTALL)
ROUGE = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
POINT_SIGMA = 50.0  # on the 0..1000 scale
TIME_SCALE = 2.0  # seconds

Fields = dict[str, Any]  # a structured answer, with None for each part that is missing or malformed


# Readers: each gives None for a malformed value.


def number(value: Any) -> float | None:
    try:
        result = float(value.replace(",", "") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return None
    return result if abs(result) < 1e100 and not isinstance(value, bool) else None  # refuses NaN; areas stay finite


def list_of(length: int, read: Callable[[Any], Any]) -> Callable[[Any], list[Any] | None]:
    def read_list(value: Any) -> list[Any] | None:
        items = [read(item) for item in value] if isinstance(value, list) else []
        return items if len(items) == length and None not in items else None

    return read_list


span = list_of(2, number)
box = list_of(4, number)
three_points = list_of(3, list_of(2, number))


def track(value: Any) -> dict[str, list[float] | None] | None:
    """A box per second. Null entries are dropped, since tables fill in the keys of other rows with them."""
    entries = value.items() if isinstance(value, dict) else ()
    return {str(second): box(item) for second, item in entries if item is not None} or None


def read_fields(answer: Any, shape: dict[str, Callable[[Any], Any]]) -> Fields:
    if isinstance(answer, str):
        with contextlib.suppress(ValueError, RecursionError):
            answer = json.loads(answer)
    return {name: read(answer.get(name)) if isinstance(answer, dict) else None for name, read in shape.items()}


def is_well_formed(fields: Fields) -> bool:
    return all(is_well_formed(value) if isinstance(value, dict) else value is not None for value in fields.values())


# Text tasks: (answer, truth) to accuracy.


def true_number(truth: str) -> float:
    if (value := number(truth)) is None:
        raise ValueError(f"The ground truth is not a number: {truth!r}")
    return value


def numerical(answer: str, truth: str) -> float:
    given, true = number(answer), true_number(truth)
    return float(given is not None and round(given, 2) == round(true, 2))


def regression(answer: str, truth: str) -> float:
    given, true = number(answer), true_number(truth)
    error = math.inf if given is None else abs(given - true) / (abs(true) + 1e-8)
    return sum(error < step / 20 for step in range(1, 11)) / 10


def ocr(answer: str, truth: str) -> float:
    true_words = truth.split()
    edits = list(range(len(true_words) + 1))  # from the answer so far to each prefix of the truth
    for word in answer.split():
        before, edits = edits, [edits[0] + 1]
        for index, true_word in enumerate(true_words):
            edits.append(min(before[index] + (word != true_word), before[index + 1] + 1, edits[-1] + 1))
    return max(0.0, 1 - edits[-1] / max(1, len(true_words)))


def open_ended(answer: str, truth: str) -> float:
    return sum(score.fmeasure for score in ROUGE.score(truth, answer).values()) / 3


def maths(answer: str, truth: str) -> float:
    """math-verify's timeout is not an `Exception`. It escapes, so that the response is counted and not scored 0."""
    lines = [" ".join(text.replace("\\$", "").split()) for text in (truth, answer)]
    delimited = [line if re.search(r"\$|\\boxed|\\[(\[]", line) else f"${line}$" for line in lines]
    try:
        return float(verify(*(parse(text, raise_on_error=True) for text in delimited), raise_on_error=True))
    except Exception:
        return float(grade_answer(answer, truth))


TEXT_TASKS: dict[str, Callable[[str, str], float]] = {
    "multiple choice": lambda answer, truth: float(grade_answer(answer, truth)),
    "numerical": numerical,
    "regression": regression,
    "ocr": ocr,
    "open-ended": open_ended,
    "math": maths,
}


# Structured tasks: (predicted fields, true fields) to accuracy.


def time_iou(given: list[float] | None, true: list[float]) -> float:
    if given is None:
        return 0.0
    overlap = min(given[1], true[1]) - max(given[0], true[0])
    extent = max(given[1], true[1]) - min(given[0], true[0])
    return max(overlap, 0.0) / extent if extent > 1e-12 else 0.0


def area(left: float, top: float, right: float, bottom: float) -> float:
    return max(right - left, 0.0) * max(bottom - top, 0.0)


def box_iou(given: list[float] | None, true: list[float]) -> float:
    if given is None:
        return 0.0
    overlap = area(*map(max, given[:2], true[:2]), *map(min, given[2:], true[2:]))
    union = area(*given) + area(*true) - overlap
    return overlap / union if union > 1e-12 else 0.0


def tracking(given: Fields, true: Fields) -> float:
    """The mean is over all true seconds, so that leaving out the hard ones earns nothing."""
    boxes = given["boxes"] or {}
    return sum(box_iou(boxes.get(second), true_box) for second, true_box in true["boxes"].items()) / len(true["boxes"])


def closeness(given: list[list[float]], true: list[list[float]]) -> float:
    distance = min(sum(map(math.dist, pairing, true)) for pairing in itertools.permutations(given)) / 3
    return math.exp(-(distance**2) / (2 * POINT_SIGMA**2))


def segmentation(given: Fields, true: Fields) -> float:
    if any(value is None for name, value in given.items() if name != "boxes"):
        return 0.0
    iou = box_iou(given["boxes"], true["boxes"])
    points = sum(closeness(given[name], true[name]) for name in ("positive_points", "negative_points"))
    if "time" not in true:
        return 0.5 * iou + 0.25 * points
    return 0.3 * iou + 0.3 * math.exp(-abs(given["time"] - true["time"]) / TIME_SCALE) + 0.2 * points


MASK_HINTS = {"boxes": box, "positive_points": three_points, "negative_points": three_points}
STRUCTURED_TASKS: dict[str, tuple[dict[str, Callable[[Any], Any]], Callable[[Fields, Fields], float]]] = {
    "temporal grounding": ({"time": span}, lambda given, true: time_iou(given["time"], true["time"])),
    "spatial grounding": ({"boxes": box}, lambda given, true: box_iou(given["boxes"], true["boxes"])),
    "spatial-temporal grounding": (
        {"time": span, "boxes": track},
        lambda given, true: (time_iou(given["time"], true["time"]) + tracking(given, true)) / 2,
    ),
    "tracking": ({"boxes": track}, tracking),
    "segmentation image": (MASK_HINTS, segmentation),
    "segmentation video": ({**MASK_HINTS, "time": number}, segmentation),
}


def grade_structured(task: str, answer: str, truth: Any) -> tuple[float, float]:
    """Accuracy and structure."""
    shape, accuracy = STRUCTURED_TASKS[task]
    given, true = read_fields(answer, shape), read_fields(truth, shape)
    if not is_well_formed(true):
        raise ValueError(f"The ground truth of a {task} row must be JSON with valid {', '.join(shape)}: {truth!r}")
    if shape.get("boxes") is not track:
        return accuracy(given, true), 0.5 * is_well_formed(given)
    covered = sum((given["boxes"] or {}).get(second) is not None for second in true["boxes"]) / len(true["boxes"])
    return accuracy(given, true), 0.25 * is_well_formed(given) + 0.25 * covered


def answer_in(text: str) -> str:
    """The first answer block, or else the whole text."""
    block = ANSWER.match(text)
    return (block[1] if block else text).strip()


def score_one(reward_input: dict[str, Any], format_weight: float) -> dict[str, float]:
    response, tags = TAG.subn(r"<\1\2>", reward_input["response"].strip())  # only the tags lose their spaces
    formatted = float(tags == 4 and FORMAT.fullmatch(response) is not None)
    answer, truth = answer_in(response), reward_input["ground_truth"]
    truth = truth if isinstance(truth, dict) else answer_in(str(truth))
    task = str(reward_input["problem_type"]).strip().lower()
    if task == "segmentation":
        task += " video" if str(reward_input["data_type"]).strip().lower() == "video" else " image"

    if task in STRUCTURED_TASKS:
        accuracy, structure = grade_structured(task, answer, truth)
    elif task in TEXT_TASKS:
        accuracy, structure = TEXT_TASKS[task](answer, truth), 0.5
    else:
        warnings.warn(f"No reward is known for the problem_type {task!r}, so its accuracy is 0.", stacklevel=1)
        task, accuracy, structure = "unknown", 0.0, 0.5
    return {
        "overall": (1 - format_weight) * accuracy + format_weight * formatted + structure * formatted,
        "format": formatted,
        "accuracy": accuracy,
        "structure_reward": structure * formatted,
        f"{re.sub('[ -]', '_', task)}_accuracy": accuracy,
    }


def compute_score(reward_inputs: list[dict[str, Any]], format_weight: float = 0.1) -> list[dict[str, float]]:
    return [score_one(reward_input, format_weight) for reward_input in reward_inputs]
