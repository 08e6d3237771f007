"""Reading and changing a config by dotted key, such as `worker.rollout.n`."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Literal

from easyr1.config.declarations import HARMLESS, LIMITS_DRAWS, RECORDED, OnResume
from easyr1.config.schema import Config

Overrides = dict[str, Any]  # values by dotted key


def leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """Every key under a section: its dotted name, its field and its value."""
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from leaves(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field, value


def changed_keys(config: Config) -> list[str]:
    """The dotted keys whose values differ from the defaults."""
    defaults = {name: value for name, _, value in leaves(Config())}
    return [name for name, _, value in leaves(config) if value != defaults[name]]


def overridden(config: Config, overrides: Overrides) -> Config:
    """A copy of the config with these values, which are not validated."""
    config = copy.deepcopy(config)
    for key, value in overrides.items():
        set_key(config, key, value)
    return config


def set_key(config: Config, key: str, value: Any) -> None:
    *sections, name = key.split(".")
    setattr(functools.reduce(getattr, sections, config), name, value)


def nested_under(key: str, value: Any) -> dict[str, Any]:
    """The mapping that `key=value` stands for: `a.b=1` is `{"a": {"b": 1}}`."""
    name, dot, rest = key.partition(".")
    return {name: nested_under(rest, value) if dot else value}


def on_resume(config: Config) -> dict[str, OnResume]:
    """What changing each dotted key means to a resumed run with this config."""
    limits_draws = RECORDED if config.algorithm.partial_rollout.enable else HARMLESS
    declared = {name: field.metadata["on_resume"] for name, field, _ in leaves(config)}
    return {name: limits_draws if kind is LIMITS_DRAWS else kind for name, kind in declared.items()}


def keys_naming(what: Literal["script", "files"]) -> tuple[str, ...]:
    """The last parts of the keys that are declared to name a script, or files."""
    return tuple({field.name for _, field, _ in leaves(Config()) if field.metadata["names"] == what})
