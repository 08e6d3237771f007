"""How many of the run's GPUs should generate, when the engines have their own."""

import copy
from collections.abc import Iterator

from easyr1.config.checks import rank_contradictions
from easyr1.config.schema import Config
from easyr1.preflight.text import counted

# Assumed shares of a card's peak rate. Decoding waits for memory, so its share is small.
_TRAINING_SHARE, _DECODING_SHARE = 0.4, 0.05


def describe_split(config: Config, prompt_tokens: float) -> Iterator[str]:
    """Lines that suggest an `engine_num`, from a rough count of the FLOPs in generating and in training."""
    rollout, response = config.worker.rollout, config.data.max_response_length / 2
    flops = 6 * config.worker.actor.ppo_epochs  # per weight and token: 2 forward and 4 backward
    if config.uses_kl:
        flops += 2  # the reference's forward
    if config.needs.critic:
        flops += 8  # the critic's forward for values, and its update
    training = flops * (prompt_tokens + rollout.n * response) / _TRAINING_SHARE
    generating = 2 * prompt_tokens / _TRAINING_SHARE + 2 * rollout.n * response / _DECODING_SHARE

    def step_time(split: Config) -> float:
        return max(generating / split.engine_ranks, training / split.learner_ranks)

    splits = (_with_engines(config, count) for count in range(1, config.world_size))
    valid = [split for split in splits if not any(rank_contradictions(split))]
    best = min(valid, key=step_time, default=config)
    yield f"{counted(config.engine_ranks, 'worker')} of {config.world_size} generate, and the rest train."
    yield (
        f"If responses take half their limit, generation is about {generating / (generating + training):.0%} of the "
        f"work, which suggests worker.rollout.engine_num={best.worker.rollout.engine_num}. The run's "
        "perf/engine_idle_share and perf/trainer_idle_share will tell better."
    )
    if not config.synchronizer.max_staleness:
        yield "Each side waits for the other. They overlap with synchronizer.sync_offset=1."


def _with_engines(config: Config, count: int) -> Config:
    config = copy.deepcopy(config)
    config.worker.rollout.engine_num = count
    return config
