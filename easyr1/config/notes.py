"""Warnings about a config that can run: keys without effect, and settings that seldom do what was meant."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from easyr1.config.declarations import Condition
from easyr1.config.fields import changed_keys
from easyr1.config.schema import CORRECTS_FOR_ENGINE, Config

_NO_EFFECT = "No effect, since"
_DIVIDE_BY_DEVIATION = ("grpo", "grpo_passk", "ema_grpo", "multi_step_grpo")


class _Requirement(NamedTuple):
    """One of a key's conditions, in a given config."""

    condition: Condition
    subject: Any  # what the condition is about
    reason: str  # why the key has no effect, if the condition does not hold


def _requirements(config: Config, key: str) -> Iterator[_Requirement]:
    """The conditions that a key and its sections declare, the outermost first."""
    names, sections, fields = key.split("."), [config], []
    for name in names:
        fields.append(next(field for field in dataclasses.fields(sections[-1]) if field.name == name))
        sections.append(getattr(sections[-1], name))
    for depth, field in enumerate(fields, 1):
        own = min(depth, len(names) - 1)  # a section's conditions are about itself, and a key's about its section
        subjects = {"run": config, "section": sections[own], "role": sections[2]}
        for condition in () if fields[-1].metadata["always_applies"] else field.metadata["only_if"]:
            reason = condition.otherwise.format(run=config, section=names[own - 1])
            yield _Requirement(condition, subjects[condition.scope], reason)


def unused_keys(config: Config) -> list[str]:
    """A warning for each group of keys that were set, but that the rest of the config leaves without effect."""
    keys_by_reason = defaultdict(list)
    for key in changed_keys(config):
        for condition, subject, reason in _requirements(config, key):
            if condition.holds and not condition.holds(subject):
                keys_by_reason[reason].append(key)
                break
    return [no_effect(keys, reason) for reason, keys in keys_by_reason.items()]


def unmet(config: Config, condition: Condition) -> list[str]:
    """The warning, if one is due, for a condition that the caller has found not to hold."""
    keys = [
        key for key in changed_keys(config) if any(each.condition is condition for each in _requirements(config, key))
    ]
    return [no_effect(keys, condition.otherwise.format(run=config))] if keys else []


def doubtful_settings(config: Config) -> Iterator[str]:
    """A warning for each setting that the config spells out, and that is probably a mistake. It runs as given."""
    algorithm, actor = config.algorithm, config.worker.actor
    if not config.corrects_for_engine and algorithm.old_log_probs != "engine":
        yield from unmet(config, CORRECTS_FOR_ENGINE)
    if config.trainer.val_only:
        return
    if actor.fsdp.torch_dtype in ("bf16", "fp16") and actor.optim.strategy == "adamw" and not actor.model.lora.rank:
        yield (
            "Half-precision weights round small updates away. Set worker.actor.optim.strategy=adamw_bf16, which "
            "carries the rounding error over, or unset worker.actor.fsdp.torch_dtype."
        )
    if config.uses_kl and algorithm.use_kl_loss and algorithm.kl_penalty == "kl":
        yield (
            "As a loss, algorithm.kl_penalty=kl has an expected gradient of zero, so it does not hold the model near "
            "its reference. Set algorithm.kl_penalty=low_var_kl."
        )
    if config.uses_kl and not algorithm.use_kl_loss and algorithm.adv_estimator in _DIVIDE_BY_DEVIATION:
        yield (
            f"KL is subtracted from the reward, and {algorithm.adv_estimator} divides by the rewards' deviation. In a "
            "group whose scores tie, that scales KL noise up to full-size advantages. Set algorithm.use_kl_loss=true "
            "with algorithm.kl_penalty=low_var_kl, or algorithm.disable_kl=true."
        )
    if algorithm.partial_rollout.enable:
        batch = config.data.rollout_batch_size
        wanted = algorithm.partial_rollout.oversampling * batch
        limits = {
            "data.mini_rollout_batch_size": config.data.mini_rollout_batch_size or 0,
            "trainer.max_try_make_batch": config.trainer.max_try_make_batch * batch,
        }
        for key, limit in limits.items():
            if 0 < limit < wanted:
                yield (
                    f"{key} allows {limit} prompts, and algorithm.partial_rollout.oversampling asks for {wanted:g}. "
                    "So fewer responses can pause, or none. Raise it."
                )
    if config.data.train_batch_size and config.needs.rollouts and not config.worker.agent.enabled:
        yield "data.train_batch_size counts responses here. verl's key of that name is data.rollout_batch_size."


def no_effect(keys: Sequence[str], reason: str) -> str:
    return f"{_NO_EFFECT} {reason}: {', '.join(keys)}."


def keys_in(note: str) -> list[str]:
    """The keys that a warning of `no_effect` names. Any other warning has none."""
    return note.rpartition(": ")[2].removesuffix(".").split(", ") if note.startswith(_NO_EFFECT) else []
