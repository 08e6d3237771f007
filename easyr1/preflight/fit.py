"""The memory estimate in words."""

from collections.abc import Iterator

from easyr1.config.fields import overridden
from easyr1.config.schema import Config
from easyr1.memory.activations import Longest
from easyr1.memory.cards import GB, Card
from easyr1.memory.estimate import Estimate, Phase
from easyr1.memory.model_size import ModelSize
from easyr1.memory.plan import Planner, describe_plan, has_automatic_keys
from easyr1.messages import UserError
from easyr1.preflight.memory_fixes import find_fixes
from easyr1.preflight.text import counted

_SMALLER_RUN = "Try worker.actor.model.lora.rank=32, shorter prompts and responses, or a smaller model."


def describe_fit(config: Config, size: ModelSize, longest: Longest, card: Card) -> Iterator[str]:
    """The lines of the check's Memory section. Raises a `UserError` that names a fix if a phase does not fit."""
    if config.trainer.device == "cuda" and has_automatic_keys(config):
        planner = Planner(config, size, longest, card.bytes)
        plan = planner.choose(planner.first_limits)
        yield describe_plan(plan, card.bytes)
        config = overridden(config, plan)
    estimate = Estimate(config, size, longest, card.bytes)
    phases = estimate.phases()
    yield f"The model has {size.whole.total / 1e6:,.1f}M parameters, and {size.whole.trained / 1e6:,.1f}M are trained."
    yield (
        f"GB per {card.name} (of {card.bytes / GB:.1f}, with {config.world_size} in the run), if every prompt has "
        f"{counted(longest.prompt, 'token')} and every response {config.data.max_response_length:,}:"
    )
    width = max(len(phase.name) for phase in phases)
    yield from (f"  {phase.name:{width}}  {_figures(phase, card)}" for phase in phases)
    too_large = [phase.name for phase in phases if phase.shortfall]
    if not too_large:
        yield "It should fit."
        return
    advice = _SMALLER_RUN
    if changes := find_fixes(estimate):
        overrides = "".join(f"\n  {key}={str(value).lower()}" for key, value in changes.items())
        advice = f"It should fit with:{overrides}"
    raise UserError(f"Memory will run out ({', '.join(too_large)}). {advice}")


def _figures(phase: Phase, card: Card) -> str:
    """A phase's total in GB, written as the sum of its parts."""
    parts = {name: size / GB for name, size in (phase.parts | {"overhead": phase.overhead}).items()}
    room = f" of {phase.room / GB:.1f}" if phase.room != card.bytes else ""
    terms = " + ".join(f"{name} {size:.1f}" for name, size in parts.items() if size >= 0.05)
    warning = "  TOO MUCH" if phase.shortfall else ""
    return f"{phase.total / GB:6.1f}{room} = {terms}{warning}"
