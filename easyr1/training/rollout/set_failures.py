"""Stopping when a whole dataset cannot be scored. In a mixture it may be too small to reach the limit on failures."""

from collections import Counter, defaultdict

from easyr1.data.dataset import TaskSet
from easyr1.messages import UserError
from easyr1.records import Group, Task

_ENOUGH_ROWS = 4  # fewer may all fail by chance


def wholly_failed(name: str, responses: int) -> UserError:
    return UserError(
        f"None of the {responses:,} responses to {name} could be scored, so the run would leave that set out. The "
        "warnings above show why. Fix the reward, or remove the set, or set worker.reward.max_failure_share=1."
    )


class SetFailures:
    """Watches each dataset in a set until one of its responses has been scored."""

    def __init__(self, tasks: TaskSet, max_failure_share: float) -> None:
        watched = {name: len(rows) for name, rows in tasks.sources.items() if len(rows) > 1 and max_failure_share < 1}
        self.enough_rows = {name: min(rows, _ENOUGH_ROWS) for name, rows in watched.items()}
        self.failed_rows: dict[str, set[str]] = defaultdict(set)
        self.failed_responses: Counter[str] = Counter()

    def observe(self, groups: list[Group], n: int) -> None:
        for group in groups:
            self.record(group.task, bool(group.episodes), n)

    def record(self, task: Task, is_scored: bool, n: int) -> None:
        """Note whether any of a row's `n` responses was scored."""
        for source in task.sources:
            if is_scored:
                self.enough_rows.pop(source, None)
            elif source in self.enough_rows:
                self.failed_rows[source].add(task.id)
                self.failed_responses[source] += n

    def check(self) -> None:
        for source, rows in self.failed_rows.items():
            if len(rows) >= self.enough_rows.get(source, len(rows) + 1):
                raise wholly_failed(source, self.failed_responses[source])
