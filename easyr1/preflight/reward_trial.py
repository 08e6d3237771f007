"""The reward on a few rows' true answers, and on wrong ones."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from easyr1.config.schema import AlgorithmConfig
from easyr1.messages import UserError, log
from easyr1.preflight.text import printable, scores_in_words
from easyr1.records import Prompt, Task, Turn
from easyr1.rewards.inputs import RewardScore, reward_input
from easyr1.rewards.pool import RewardPool

# A reward reads the answer from a place that only its prompt names, so each usual one is tried.
FORMS = (
    "{}",
    "<think>I look closely.</think><answer>{}</answer>",
    "<think>I look closely.</think> \\boxed{{{}}}",
    "Answer: {}",
)
ROWS_TRIED = 3
_MOST_CHARACTERS = 200

Score = Callable[[Task, Sequence[str]], list[RewardScore | None]]


def scorer(pool: RewardPool, tokenize: Callable[[str], list[int]]) -> Score:
    """Scores texts as one group of responses to a task."""

    def turn(text: str) -> Turn:
        ids, nothing = np.array([*tokenize(text), 0]), np.zeros(0, np.int64)  # only counted, with the closing token
        return Turn(Prompt("", nothing, nothing[None]), ids, np.zeros(len(ids), np.float32), "stop", 0, text)

    def score(task: Task, texts: Sequence[str]) -> list[RewardScore | None]:
        return pool.submit([[reward_input(task, turn(text), 1) for text in texts]], [task.location]).result()[0]

    return score


def describe_reward(tasks: list[Task], score: Score, algorithm: AlgorithmConfig) -> Iterator[str]:
    """Wrong answers come from the other `tasks`."""
    names: set[str] = set()
    tells_apart = False
    for task in tasks[:: max(1, len(tasks) // ROWS_TRIED)][:ROWS_TRIED]:
        truths, wrong = _spellings(task.answer), _wrong_answer(task, tasks)
        pairs = [(form.format(truth), form.format(wrong)) for truth in truths for form in FORMS]
        texts = [text for pair in pairs for text in pair]
        scores = dict(zip(texts, score(task, texts), strict=True))
        overall = {text: each["overall"] if each else -np.inf for text, each in scores.items()}
        best = pairs[int(np.argmax([overall[true] for true, _ in pairs]))]
        yield f"{printable(task.location)}:"
        yield from (_line(label, text, scores[text]) for label, text in zip(("true ", "wrong"), best, strict=True))
        names.update(*(each for each in scores.values() if each))
        tells_apart |= overall[best[0]] > overall[best[1]]
    if not tells_apart:
        log.warning(
            "The reward never scored the true answer above the wrong one, whether bare, in <answer>, in \\boxed or "
            "after `Answer:`. Check data.answer_key. If it expects another form, try that with --response."
        )
    if algorithm.online_filtering and algorithm.filter_key not in names:
        raise UserError(
            f"algorithm.filter_key: the reward gave no {algorithm.filter_key!r}. "
            f"Choose one of its scores: {', '.join(sorted(names))}."
        )


def describe_responses(task: Task, responses: Sequence[str], score: Score) -> Iterator[str]:
    yield f"{printable(task.location)}, whose answer is {printable(_spellings(task.answer)[0], _MOST_CHARACTERS)}:"
    yield from (_line("yours", text, scores) for text, scores in zip(responses, score(task, responses), strict=True))


def _line(label: str, text: str, scores: RewardScore | None) -> str:
    return f'  {label} "{printable(text, _MOST_CHARACTERS)}": {scores_in_words(scores)}'


def _spellings(answer: Any) -> list[str]:
    """A list is one structured answer or several accepted ones, and a text may come in its tags already."""
    if isinstance(answer, str):
        return [answer.removeprefix("<answer>").removesuffix("</answer>")]
    whole = json.dumps(answer, ensure_ascii=False, default=str)
    return [whole, answer[0]] if isinstance(answer, list) and answer and isinstance(answer[0], str) else [whole]


def _wrong_answer(task: Task, others: list[Task]) -> str:
    truth = _spellings(task.answer)[0]
    answers = (_spellings(other.answer)[0] for other in others)
    return next(each for each in (*answers, "0", "1") if each != truth)
