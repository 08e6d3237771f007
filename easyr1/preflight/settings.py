"""The lines of `easyr1 check` about the resolved config, and what its batch sizes come to."""

import math
from collections.abc import Iterator

import yaml

from easyr1.config.credentials import without_secrets
from easyr1.config.fields import changed_keys, leaves
from easyr1.config.schema import Config
from easyr1.learner.packing import Budget
from easyr1.learner.spec import actor_spec
from easyr1.preflight.text import counted
from easyr1.tracking.history import nest
from easyr1.training.run_record import count_steps


def describe_config(config: Config, every_key: bool) -> Iterator[str]:
    """The config as YAML, without credentials."""
    values = without_secrets({name: value for name, _, value in leaves(config)})
    if not every_key:
        yield "# Keys that have their default are left out. --all_keys shows them."
    shown = nest({name.replace(".", "/"): values[name] for name in (values if every_key else changed_keys(config))})
    yield from yaml.safe_dump(shown, sort_keys=False, allow_unicode=True, width=math.inf).splitlines()


def describe_step(config: Config) -> Iterator[str]:
    """How many prompts, responses and optimizer steps a training step has."""
    data, actor, n = config.data, config.worker.actor, config.worker.rollout.n
    prompts, mini_batch = data.rollout_batch_size, actor.global_batch_size
    if not config.needs.rollouts:
        updates = counted(prompts // mini_batch * actor.ppo_epochs, "optimizer step")
        yield f"A step takes {counted(prompts, 'row')}, and makes {updates} of {counted(mini_batch, 'row')}."
        return
    yield (
        f"A step draws {counted(prompts, 'prompt')} and samples {counted(n, 'response')} to each: "
        f"{prompts * n:,} in all, of up to {counted(data.max_response_length, 'token')}."
    )
    if config.worker.agent.enabled:
        yield f"Each of those is an episode of up to {counted(config.worker.agent.max_turns, 'such turn')}."
    if data.train_batch_size:
        yield f"It draws fewer prompts, or more, until it has {counted(data.train_batch_size, 'turn')}."
    if config.algorithm.online_filtering:
        yield f"It draws more until {prompts:,} groups pass the filter on `{config.algorithm.filter_key}`."
    epochs = f", since it goes over them {actor.ppo_epochs} times" if actor.ppo_epochs > 1 else ""
    yield (
        f"It makes {counted(prompts // mini_batch * actor.ppo_epochs, 'optimizer step')}{epochs}. One takes "
        f"{counted(mini_batch, 'prompt')} with {counted(mini_batch * n, 'response')}."
    )


def describe_passes(config: Config) -> Iterator[str]:
    """How an optimizer step is split over the data-parallel ranks, and into micro-batches."""
    actor = config.worker.actor
    data_parallel_size = config.learner_ranks // actor.ulysses_size
    worker = "GPU" if config.trainer.device == "cuda" else "CPU worker"
    rank = f"{actor.ulysses_size}-{worker} Ulysses group" if actor.ulysses_size > 1 else worker
    budget = Budget.of(actor_spec(config), training=True)
    holds = counted(int(budget.tokens), "token") if actor.dynamic_batching else f"{int(budget.responses)} responses"
    if actor.dynamic_batching and actor.max_tokens_per_pack == "auto" and config.trainer.device == "cuda":
        holds = "as many tokens as the Memory section chooses"
    prompts = counted(math.ceil(actor.global_batch_size / data_parallel_size), "prompt")
    share = (
        f"Each of {counted(data_parallel_size, rank)} takes about"
        if data_parallel_size > 1
        else f"The one {rank} takes"
    )
    yield f"{share} {prompts} of an optimizer step, in passes of up to {holds}."


def describe_length(config: Config, rows: int) -> Iterator[str]:
    """How many steps and epochs the run has."""
    steps = count_steps(config, rows)
    epochs = steps * config.data.rollout_batch_size / rows
    at_least = "at least " if config.algorithm.online_filtering else ""
    yield f"The run has {counted(steps, 'step')}, which use each of the {rows:,} rows {at_least}{epochs:.3g} times."
