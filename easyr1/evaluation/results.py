"""From each model's responses to the rows of the result: one for each set, slice and model."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from easyr1.data.dataset import TaskSet
from easyr1.data.nested import cell_of
from easyr1.evaluation import statistics
from easyr1.messages import UserError
from easyr1.tracking.metrics import pass_at
from easyr1.tracking.rollout_dump import ROLLOUTS_FOLDER, read_rollouts

SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class PromptResult:
    """One model's responses to one prompt. The lists have one item for each that was scored."""

    cells: dict[str, str]  # in the columns that the results are split by
    scores: list[dict[str, float]]
    answers: list[str]
    lengths: list[int]
    cut_off: int


SetResults = dict[str, PromptResult]  # by the task's id


def read_results(folder: Path, tasks: dict[str, TaskSet], columns: list[str]) -> dict[str, SetResults]:
    """A model's results, by set. A row that could not be loaded or played is there too, without responses."""

    def cells(row: dict[str, Any]) -> dict[str, str]:
        values = {column: cell_of(row, column) for column in columns}
        return {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for key, value in values.items()
        }

    sets = {
        name: {task.id: PromptResult(cells(task.columns), [], [], [], 0) for task in own} for name, own in tasks.items()
    }
    for group in read_rollouts(folder / ROLLOUTS_FOLDER):
        inputs, results = group.inputs, sets[group.split.removeprefix("val/")]
        results[group.task_id] = PromptResult(
            results[group.task_id].cells,
            group.scores,
            [statistics.final_answer(each["response"]) for each in inputs],
            [each.get("episode_length", each["response_length"]) for each in inputs],
            sum(each["finish_reason"] == "length" for each in inputs),
        )
    return sets


def result_rows(
    models: dict[str, dict[str, SetResults]], columns: list[str], n: int, set_sizes: dict[str, int]
) -> list[dict[str, Any]]:
    """The whole result. `models` has each model's results by its label, and the others are compared with the first.

    All are judged on the rows that all could take. `set_sizes` has the number of rows in each set's tables.
    """
    rows, lowest = [], _lowest_scores([results for sets in models.values() for results in sets.values()])
    for name, size in set_sizes.items():
        shared = set.intersection(*(set(sets[name]) for sets in models.values()))
        if not shared:
            raise UserError(f"No row of {name} fits all the models. Raise data.max_prompt_length.")
        prompts = {
            label: {task_id: result for task_id, result in sets[name].items() if task_id in shared}
            for label, sets in models.items()
        }
        everything = [result for results in prompts.values() for result in results.values()]
        scored = [scores for result in everything for scores in result.scores]
        key = "accuracy" if scored and all("accuracy" in scores for scores in scored) else "overall"
        for column in (None, *columns):
            slices: dict[str | None, dict[str, SetResults]] = defaultdict(lambda: defaultdict(dict))
            for label, results in prompts.items():
                for task_id, result in results.items():
                    slices[result.cells[column] if column else None][label][task_id] = result
            table = []
            for value in sorted(slices, key=_natural_order):
                where: dict[str, Any] = {"set": name, "by": column, "value": value, "score": key}
                where |= {} if column else {"left_out": size - len(shared)}
                table += [where | row for row in _compare(slices[value], key, n, lowest, next(iter(models)))]
            _give_verdicts(table)
            rows += table
    return rows


def _natural_order(value: str | None) -> tuple[int, str]:
    """Whole numbers by their size, and then texts."""
    return (len(value), value) if value and value.isdecimal() else (10**9, value or "")


def _lowest_scores(sets: list[SetResults]) -> dict[str, float]:
    """What a failure counts as, for every model alike: the lowest score of any, or 0 if none was lower."""
    scored = [scores for results in sets for result in results.values() for scores in result.scores]
    return {key: min([0.0, *(scores[key] for scores in scored if key in scores)]) for key in ("overall", "accuracy")}


def _compare(
    models: dict[str, SetResults], key: str, n: int, lowest: dict[str, float], first: str
) -> list[dict[str, Any]]:
    """One slice's row for each model."""
    rows, means = [], {}
    for label, results in models.items():
        values = _filled(results, key, n, lowest)  # [prompts, n]
        means[label] = dict(zip(results, values.mean(1), strict=True))
        lengths = [length for result in results.values() for length in result.lengths]
        row = {
            "model": label,
            "prompts": len(results),
            "mean": float(values.mean()),
            "interval": statistics.mean_interval(values.mean(1)),
            "overall": float(_filled(results, "overall", n, lowest).mean()),
            "length": float(np.mean(lengths)) if lengths else None,
            "responses": values.size,
            "cut_off": sum(result.cut_off for result in results.values()),
            "unscored": values.size - len(lengths),
        }
        if n > 1:
            for k in sorted({n, *(2**power for power in range(1, n.bit_length()))}):
                row[f"pass@{k}"] = float(np.mean([pass_at(k, own) for own in values.tolist()]))
            votes = [
                statistics.majority_score(result.answers, own[: len(result.answers)]) if result.answers else own[0]
                for result, own in zip(results.values(), values.tolist(), strict=True)
            ]
            row["majority"] = float(np.mean(votes))
        if label != first:
            differences = np.array([means[label][task_id] - means[first][task_id] for task_id in results])
            row |= {"paired_prompts": len(results), "difference": float(differences.mean())}
            row |= {"difference_interval": statistics.student_interval(differences)}
            row |= {"p_value": statistics.paired_p_value(differences)}
        rows.append(row)
    return rows


def _filled(results: SetResults, key: str, n: int, lowest: dict[str, float]) -> np.ndarray:
    """A score as [prompts, n], with each prompt's failures last."""
    return np.array(
        [[own[key] for own in result.scores] + [lowest[key]] * (n - len(result.scores)) for result in results.values()]
    )


def _give_verdicts(table: list[dict[str, Any]]) -> None:
    """Correct a table's p-values for their number, and say of each difference whether it is more than noise."""
    compared = [row for row in table if "p_value" in row]
    for row, corrected in zip(compared, statistics.holm([row["p_value"] for row in compared]), strict=True):
        direction = "better" if row["difference"] > 0 else "worse"
        row |= {"corrected_p_value": corrected, "verdict": direction if corrected < SIGNIFICANCE else "noise"}
