"""Filling the config's dataclasses from plain values, which pydantic converts and validates.

Keys are validated one by one, not as one model. An invalid key then keeps its default while the others are set, so the
later checks of files and contradictions can still run, and the user sees every mistake at once.
"""

import dataclasses
import difflib
import functools
import math
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Union

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from easyr1.config.declarations import BOUNDS
from easyr1.config.fields import leaves
from easyr1.config.other_names import advice_for
from easyr1.config.schema import ESTIMATORS, LOSSES, Config

_DTYPE_ALIASES = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}
_COMMA_SEPARATED = ("logger", "target_modules")
_BUILT_IN = {"adv_estimator": ESTIMATORS, "loss_type": LOSSES}  # any other value is a path, and stays as typed
_BLANKS = ("", "\u201c\u201d", "\u2018\u2019")  # the empty string, also in an editor's curly quotes


def fill(section: Any, values: Mapping[Any, Any], prefix: str = "") -> dict[str, str]:
    """Set a section's fields from nested values. Returns an error message for each unknown or invalid dotted key."""
    fields = {field.name: field for field in dataclasses.fields(section)}
    errors: dict[str, str] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name not in fields:
            advice = advice_for(key, value, _all_keys())
            errors |= advice or {key: f"unknown key. {_did_you_mean(str(name), list(fields), prefix)}"}
        elif not dataclasses.is_dataclass(getattr(section, name)):
            try:
                setattr(section, name, _validate(fields[name], value, default=getattr(section, name)))
            except ValidationError as error:
                errors[key] = _explain(error, fields[name], value)
        elif isinstance(value, Mapping):
            errors |= fill(getattr(section, name), value, f"{key}.")
        elif value is not None:
            errors[key] = f"this is a section, but it was given {value!r}. Put its keys under it."
    return errors


def describe(annotation: Any) -> str:
    """A key's type in words, for error messages and the configuration reference."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (Union, types.UnionType):
        return " or ".join(describe(option) for option in arguments if option is not types.NoneType)
    if origin is Literal:
        return f"one of {', '.join(arguments)}" if len(arguments) > 1 else arguments[0]
    if origin is list:
        return f"a list (each {describe(arguments[0])})"
    return _TYPE_NAMES[origin or annotation]


def _validate(field: dataclasses.Field[Any], value: Any, default: Any) -> Any:
    """The value as its field's type. A blank gives the default: required keys are checked later."""
    takes_null = types.NoneType in typing.get_args(field.type)
    null_means_default = not takes_null and (isinstance(default, str) or default in (None, [], {}))
    if value in _BLANKS or (value is None and null_means_default):
        return default
    if field.name in _COMMA_SEPARATED and isinstance(value, str):
        value = [part.strip() for part in value.split(",")]
    if (name := str(value).strip().lower()) in _BUILT_IN.get(field.name, ()):
        value = name
    return _validator(field, may_be_unset=default is None).validate_python(value)


def _explain(error: ValidationError, field: dataclasses.Field[Any], value: Any) -> str:
    """One sentence for a key. pydantic's own message has a paragraph for each member of a union."""
    for detail in error.errors():
        for bound, words in BOUNDS.items():
            if bound in detail.get("ctx", {}):
                return f"must be {words} {field.metadata[bound]}, but is {value}."
    return f"expected {describe(field.type)}, but got {value!r}."


@functools.cache
def _validator(field: dataclasses.Field[Any], may_be_unset: bool) -> TypeAdapter[Any]:
    """Built on first use, so that start-up pays only for the keys that a config sets."""
    annotation: Any = field.type
    bounds = {name: field.metadata[name] for name in BOUNDS if name in field.metadata}
    return TypeAdapter(_lenient(annotation | None if may_be_unset else annotation, bounds))


def _lenient(annotation: Any, bounds: dict[str, Any]) -> Any:
    """The annotation with its bounds, and with a reader in front of each part for the ways that people spell values.

    pydantic's lax mode will not do: it refuses `"1e3"` as an integer and `BF16` as a choice, and takes `true` as 1.
    """
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (Union, types.UnionType):
        options = tuple(_lenient(option, bounds) for option in arguments)
        return Annotated[Union[options], Field(union_mode="left_to_right")]  # noqa: UP007
    if origin is Literal:
        return Annotated[annotation, BeforeValidator(_read_choice)]
    if origin is list:
        return Annotated[types.GenericAlias(list, _lenient(arguments[0], bounds)), BeforeValidator(_read_list)]
    if origin is dict:
        name = Annotated[str, BeforeValidator(lambda given: str(given))]
        return types.GenericAlias(dict, (name, _lenient(arguments[1], bounds)))
    scalars = {
        bool: bool,
        int: Annotated[int, Field(**bounds), BeforeValidator(_read_integer)],
        float: Annotated[float, Field(**bounds), BeforeValidator(_read_float)],
        str: Annotated[str, BeforeValidator(_read_text)],
        types.NoneType: Annotated[None, BeforeValidator(lambda value: None if value in ("None", "null") else value)],
        Any: Any,
    }
    return scalars[annotation]


def _read_choice(value: Any) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def _read_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _read_text(value: Any) -> Any:
    """A number or a `Path` becomes its text. What is left as it is, pydantic refuses."""
    return value if isinstance(value, bool | list | Mapping | None) else str(value)


def _read_float(value: Any) -> float:
    """Text is read too, since an environment variable is always text."""
    try:
        number = float(value)
    except TypeError as error:  # pydantic reports only a ValueError
        raise ValueError("not a number") from error
    if isinstance(value, bool) or math.isnan(number):
        raise ValueError("not a number")
    return number


def _read_integer(value: Any) -> int | float:
    if type(value) is int:  # a float would round a large seed
        return value
    number = _read_float(value)
    return int(number) if number.is_integer() else number


def _all_keys() -> list[str]:
    return [key for key, _, _ in leaves(Config())]


def _did_you_mean(name: str, siblings: list[str], prefix: str) -> str:
    """A hint for an unknown key: the same name in another section, else a similar name here, else one anywhere."""
    keys = _all_keys()
    misplaced = [key for key in keys if key.endswith(f".{name}") and ".critic." not in key]
    nearby = [prefix + match for match in difflib.get_close_matches(name, siblings, n=1)]
    matches = misplaced[:2] or nearby or difflib.get_close_matches(prefix + name, keys, n=1, cutoff=0.75)
    return f"Did you mean {' or '.join(matches)}?" if matches else f"The keys here are {', '.join(siblings)}."
