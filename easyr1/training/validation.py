"""Scoring the policy on the validation sets."""

import dataclasses

from easyr1.config.schema import Config
from easyr1.data.dataset import TaskSet
from easyr1.tracking.metrics import ValidationTally
from easyr1.training.rollouts import Draw, Rollouts, derive_seed
from easyr1.training.sampler import training_sampling
from easyr1.training.stopwatch import Stopwatch

_FEWEST_PER_BATCH = 64  # a tiny training batch would leave the engine idle


def validate(config: Config, sets: dict[str, TaskSet], rollouts: Rollouts, step: int) -> dict[str, float]:
    """Batch by batch, so that memory does not grow with the sets. A row has the same seed at every step."""
    rollout, data = config.worker.rollout, config.data
    changes = {name: each for name, each in dataclasses.asdict(rollout.val_override_config).items() if each is not None}
    n, seed = changes.pop("n", rollout.n), changes.pop("seed", rollout.seed)
    sampling = dataclasses.replace(training_sampling(config), **changes)
    size = data.val_batch_size if data.val_batch_size > 0 else max(data.rollout_batch_size, _FEWEST_PER_BATCH)
    watch = Stopwatch(lambda phase: rollouts.tracker.progress(f"validation: {phase}"))
    tally = ValidationTally(data)
    failed = 0
    for name, tasks in sets.items():
        for start in range(0, len(tasks), size):
            batch = [tasks[index] for index in range(start, min(start + size, len(tasks)))]
            draws = [Draw(task, derive_seed(seed, "validation", task.id)) for task in batch]
            groups = [group for group in rollouts.run(draws, n, sampling, step, watch) if group is not None]
            failed += n * len(draws) - sum(len(group.episodes) for group in groups)
            tally.add(name, groups)
            rollouts.dump(step, f"val/{name}", groups)
            if start == 0:
                rollouts.tracker.log_validation(step, name, groups)
    return tally.metrics() | ({"val/failed_responses": failed} if failed else {})
