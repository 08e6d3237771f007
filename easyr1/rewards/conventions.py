"""Reward functions written for older EasyR1, verl and TRL, as functions of our inputs.

easyr1   f(inputs)                                                a list of dicts, or one
pair     f(predict, ground_truth), f(predicts, ground_truths)     two texts, or two lists
verl     f(data_source, solution_str, ground_truth, extra_info)   keywords, or the same in the plural
trl      f(completions, **columns)                                keywords, each a list
"""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter, Signature
from types import SimpleNamespace
from typing import Any

from easyr1.messages import UserError
from easyr1.plugins import Plugin

Input = dict[str, Any]

_TRUTH = re.compile(r"(ground_?truth|gt|truth|answer|solution|label|target|reference|gold)(s|_strs?|_list)?")
_READS_OUR_FIELDS = re.compile(r"""(\[|\.get\()\s*["']response(_length)?["']|\bREWARD_TYPE\b""")
_READS_A_CHAT = re.compile(r"""\[(0|-1)\]\s*\[["']content["']\]""")


@dataclass(frozen=True)
class Adapted:
    function: Callable[[Any], Any]  # of a list of inputs, or with the type `sequential` of one
    reward_type: str
    convention: str
    needs_ids: bool = False  # inputs must carry `response_ids`
    doubt: str = ""


def adapt(plugin: Plugin, kwargs: dict[str, Any], reward_type: str | None, convention: str) -> Adapted:
    """`reward_type` is what the config or the script says, if either does."""
    function = partial(plugin.load(), **kwargs)
    ours = Adapted(function, reward_type or "batch", "easyr1")
    if (signature := _signature(plugin.load(), kwargs)) is None:
        return ours
    names = [name for name in _named(signature) if name not in kwargs]
    chosen = _guess(signature, kwargs) if convention == "auto" else convention
    call = partial(_by_keyword, function, signature, kwargs)

    if chosen == "trl":
        if convention == "auto" and _takes_our_inputs(signature, kwargs) and _READS_OUR_FIELDS.search(plugin.source):
            doubt = f"{plugin.name} has TRL's signature, but its file looks like easyr1's, so it gets our inputs."
            return replace(ours, doubt=f"{doubt} Set worker.reward.convention to easyr1 or trl.")
        as_chat, needs_ids = bool(_READS_A_CHAT.search(plugin.source)), "completion_ids" in plugin.source
        return Adapted(lambda inputs: call(_for_trl(inputs, as_chat)), "batch", chosen, needs_ids)
    if chosen == "verl" and "solution_strs" in names:
        return Adapted(lambda inputs: _with_overall(call(_in_plural(map(_for_verl, inputs)))), "batch", chosen)
    if chosen == "verl":
        return Adapted(lambda one: _with_overall(call(_for_verl(one))), "sequential", chosen)

    _require_binding(plugin, signature, kwargs, positional=2 if chosen == "pair" else 1)
    if chosen == "easyr1":
        return ours
    is_plural = any(name.endswith(("s", "_list")) for name in names[:2])
    if reward_type == "batch" or (reward_type is None and is_plural):
        return Adapted(lambda inputs: function(*_pair_of_lists(inputs)), "batch", chosen)
    return Adapted(lambda one: function(one["response"], one["ground_truth"]), "sequential", chosen)


def _signature(function: Callable[..., Any], kwargs: dict[str, Any]) -> Signature | None:
    """A decorator may change the arguments, so the function inside counts only if the decorator names none."""
    outer = inner = None
    with suppress(ValueError):  # a compiled function may not tell
        inner = inspect.signature(function)
        outer = inspect.signature(function, follow_wrapped=False)
    passes_through = outer is None or not _named(outer)
    return inner if inner and passes_through and _guess(inner, kwargs) != "easyr1" else outer


def _pair_of_lists(inputs: list[Input]) -> tuple[list[str], list[Any]]:
    return [one["response"] for one in inputs], [one["ground_truth"] for one in inputs]


def _named(signature: Signature) -> list[str]:
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return [name for name, each in signature.parameters.items() if each.kind not in variadic]


def _takes_any_keyword(signature: Signature) -> bool:
    return any(each.kind is Parameter.VAR_KEYWORD for each in signature.parameters.values())


def _takes_our_inputs(signature: Signature, kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(None, **kwargs)
    except TypeError:
        return False
    return True


def _guess(signature: Signature, kwargs: dict[str, Any]) -> str:
    """One that can take our inputs gets them, unless its first parameter is plainly another trainer's."""
    names = [name for name in _named(signature) if name not in kwargs]
    may_be_ours = _takes_our_inputs(signature, kwargs)
    if {"solution_str", "solution_strs"} & {*names} and (not may_be_ours or names[0].startswith("data_source")):
        return "verl"
    is_trls = {"completions", "completion_ids"} & {*names} and _takes_any_keyword(signature)
    if is_trls and (not may_be_ours or names[0] in ("prompts", "completions", "completion_ids")):
        return "trl"
    if not may_be_ours and len(names) > 1 and _TRUTH.fullmatch(names[1]):
        return "pair"
    return "trl" if not may_be_ours and {"prompts", "completions"} <= {*names} else "easyr1"


def _require_binding(plugin: Plugin, signature: Signature, kwargs: dict[str, Any], positional: int) -> None:
    try:
        signature.bind(*[None] * positional, **kwargs)
    except TypeError as error:
        given = "the inputs as its first argument" if positional == 1 else "the response and the ground truth"
        other = " If it takes a response and a ground truth, set worker.reward.convention=pair."
        raise UserError(
            f"{plugin.key}_kwargs: {plugin.name}({', '.join(signature.parameters)}) in {plugin.path} is given "
            f"{given} and the keywords {list(kwargs)}: {error}." + other * (positional == 1 and "missing" in str(error))
        ) from None


def _by_keyword(function: Callable[..., Any], signature: Signature, kwargs: dict[str, Any], offered: Input) -> Any:
    taken = offered.keys() if _takes_any_keyword(signature) else offered.keys() & signature.parameters.keys()
    return function(**{name: offered[name] for name in taken if name not in kwargs})


def _for_verl(one: Input) -> Input:
    row = one["row"]
    given = {"solution_str": one["response"], "ground_truth": one["ground_truth"]}
    return given | {"data_source": row.get("data_source"), "extra_info": row.get("extra_info") or {}}


def _in_plural(arguments: Iterable[Input]) -> Input:
    rows = list(arguments)
    return {f"{name}s": [row[name] for row in rows] for name in rows[0]}


def _with_overall(result: Any) -> Any:
    """verl trains on `score`."""
    if inspect.isawaitable(result):
        return _awaited(result)
    if isinstance(result, list):
        return [_with_overall(each) for each in result]
    if isinstance(result, Mapping) and "overall" not in result and "score" in result:
        return {"overall" if name == "score" else name: value for name, value in result.items()}
    return result


async def _awaited(result: Awaitable[Any]) -> Any:
    return _with_overall(await result)


def _for_trl(inputs: list[Input], as_chat: bool) -> Input:
    """A completion is a text, or a list of one message if the prompts are chats or the script reads it as one."""
    as_chat = as_chat or any(len(one["messages"]) > 1 or isinstance(one["row"].get("prompt"), list) for one in inputs)
    columns = dict.fromkeys(name for one in inputs for name in one["row"] if name not in ("prompt", "completion"))
    given = {"ground_truth": [one["ground_truth"] for one in inputs]}
    given |= {name: [one["row"].get(name) for one in inputs] for name in columns}
    if all("response_ids" in one for one in inputs):
        given["completion_ids"] = [one["response_ids"] for one in inputs]
    return given | {
        "prompts": [_chat(one) if as_chat else one["prompt"] for one in inputs],
        "completions": [
            [{"role": "assistant", "content": one["response"]}] if as_chat else one["response"] for one in inputs
        ],
        "trainer_state": SimpleNamespace(global_step=inputs[0]["step"]),
    }


def _chat(one: Input) -> list[Input]:
    """TRL's text messages have a string for their content."""
    if one["media"]:
        return one["messages"]
    return [each | {"content": "".join(part["text"] for part in each["content"])} for each in one["messages"]]
