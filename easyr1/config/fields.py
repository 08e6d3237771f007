"""Filling the dataclasses from plain values, and collecting every mistake on the way."""

import copy
import dataclasses
import difflib
import functools
import math
import types
import typing
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from easyr1.config.other_names import advice_for
from easyr1.config.schema import ESTIMATORS, LOSSES, Config

Overrides = dict[str, Any]  # values by dotted key

_SPELLINGS = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}
_COMMA_SEPARATED = ("logger", "target_modules")
_BUILT_IN = {"adv_estimator": ESTIMATORS, "loss_type": LOSSES}  # any other value is a path, and stays as typed
_BLANKS = ("", "\u201c\u201d", "\u2018\u2019")  # also as an editor curls the quotes
_FAULTY = object()


def leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """Every key under a section: its dotted name, its field and its value."""
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from leaves(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field, value


def changed_keys(config: Config) -> list[str]:
    defaults = {name: value for name, _, value in leaves(Config())}
    return [name for name, _, value in leaves(config) if value != defaults[name]]


def overridden(config: Config, overrides: Overrides) -> Config:
    """A copy with these values, which are not checked."""
    config = copy.deepcopy(config)
    for key, value in overrides.items():
        *sections, name = key.split(".")
        setattr(functools.reduce(getattr, sections, config), name, value)
    return config


def fill(section: Any, values: Mapping[Any, Any], prefix: str = "") -> dict[str, str]:
    """Set a section's fields. Returns a message for each faulty key, which keeps its default."""
    fields = {field.name: field for field in dataclasses.fields(section)}
    mistakes: dict[str, str] = {}
    for name, value in values.items():
        path = f"{prefix}{name}"
        if name not in fields:
            advice = advice_for(path, value, [key for key, _, _ in leaves(Config())])
            mistakes |= advice or {path: f"unknown key. {_suggestion(str(name), list(fields), prefix)}"}
        elif not dataclasses.is_dataclass(getattr(section, name)):
            try:
                setattr(section, name, _checked(fields[name], value, getattr(section, name)))
            except ValueError as error:
                mistakes[path] = str(error)
        elif isinstance(value, Mapping):
            mistakes |= fill(getattr(section, name), value, f"{path}.")
        elif value is not None:
            mistakes[path] = f"this is a section, but it was given {value!r}. Put its keys under it."
    return mistakes


def _suggestion(name: str, siblings: list[str], prefix: str) -> str:
    everywhere = [path for path, _, _ in leaves(Config())]
    misplaced = [path for path in everywhere if path.endswith(f".{name}") and ".critic." not in path]
    nearby = [prefix + match for match in difflib.get_close_matches(name, siblings, n=1)]
    matches = misplaced[:2] or nearby or difflib.get_close_matches(prefix + name, everywhere, n=1, cutoff=0.75)
    return f"Did you mean {' or '.join(matches)}?" if matches else f"The keys here are {', '.join(siblings)}."


def _checked(field: dataclasses.Field[Any], given: Any, default: Any) -> Any:
    if given in _BLANKS or (given is None and (not default or isinstance(default, str)) and default not in (0, False)):
        return default  # a blank to be filled in; required keys are checked later
    if field.name in _COMMA_SEPARATED and isinstance(given, str):
        given = [part.strip() for part in given.split(",")]
    if _as_name(given) in _BUILT_IN.get(field.name, ()):
        given = _as_name(given)
    value = _convert(field.type, given)
    if value is _FAULTY:
        raise ValueError(f"expected {describe(field.type)}, but got {given!r}.")
    bounds = field.metadata if isinstance(value, int | float) else {}
    if "least" in bounds and value < bounds["least"]:
        raise ValueError(f"must be at least {bounds['least']}, but is {value}.")
    if "above" in bounds and value <= bounds["above"]:
        raise ValueError(f"must be above {bounds['above']}, but is {value}.")
    if "most" in bounds and value > bounds["most"]:
        raise ValueError(f"must be at most {bounds['most']}, but is {value}.")
    return value


def _convert(kind: Any, value: Any) -> Any:
    """Text is read as the wanted type, since environment variables are always text."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return next((each for option in arguments if (each := _convert(option, value)) is not _FAULTY), _FAULTY)
    if origin is Literal:
        spelled = _as_name(value).removeprefix("torch.")
        spelled = _SPELLINGS.get(spelled, spelled)
        return spelled if spelled in arguments else _FAULTY
    if origin is list:
        items = [_convert(arguments[0], each) for each in (value if isinstance(value, list) else [value])]
        return _FAULTY if _FAULTY in items else items
    if origin is dict:
        if not isinstance(value, Mapping):
            return _FAULTY
        pairs = {str(name): _convert(arguments[1], each) for name, each in value.items()}
        return _FAULTY if _FAULTY in pairs.values() else pairs
    if kind is Any:
        return value
    if kind is type(None) or value is None or isinstance(value, list | Mapping):
        return None if kind is type(None) and value in (None, "None", "null") else _FAULTY
    if kind is bool:
        return _TRUTH.get(_as_name(value), _FAULTY)
    if isinstance(value, bool):
        return _FAULTY
    return str(value) if kind is str else _number(kind, value)


def _as_name(value: Any) -> str:
    return unicodedata.normalize("NFKC", str(value)).strip().lower()


def _number(kind: type, value: Any) -> Any:
    if kind is int and isinstance(value, int):
        return value
    try:
        number = float(value)
    except (TypeError, ValueError):
        return _FAULTY
    if math.isnan(number) or (kind is int and not number.is_integer()):
        return _FAULTY
    return kind(number)


def describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(describe(option) for option in arguments if option is not type(None))
    if origin is Literal:
        return f"one of {', '.join(arguments)}" if len(arguments) > 1 else arguments[0]
    if origin is list:
        return f"a list (each {describe(arguments[0])})"
    return _NOUNS[origin or kind]
