"""Calling conventions: wraps a reward function written for older EasyR1, verl or TRL so that it takes our inputs.

easyr1   f(inputs)                                                a list of dicts, or one
pair     f(predict, ground_truth), f(predicts, ground_truths)     two texts, or two lists
verl     f(data_source, solution_str, ground_truth, extra_info)   keywords, or the same in the plural
trl      f(completions, **columns)                                keywords, each a list
"""

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter, Signature
from types import SimpleNamespace
from typing import Any

from easyr1.messages import UserError
from easyr1.plugins import Script

_Input = dict[str, Any]  # a `RewardInput`
_Keywords = dict[str, Any]

_MEDIA = ("images", "videos")  # in the inputs of a reward that asks for them

_GROUND_TRUTH_NAME = re.compile(
    r"(ground_?truth|gt|truth|answer|solution|label|target|reference|gold)(s|_strs?|_list)?"
)
# These two are searched for in the script's source.
_READS_OUR_FIELDS = re.compile(r"""(\[|\.get\()\s*["']response(_length)?["']|\bREWARD_TYPE\b""")
_READS_A_CHAT = re.compile(r"""\[(0|-1)\]\s*\[["']content["']\]""")


@dataclass(frozen=True)
class RewardFunction:
    """A user's reward function with its kwargs bound, behind our own calling convention."""

    call: Callable[[Any], Any]  # takes a list of inputs, or one input if `reward_type` is sequential
    reward_type: str
    convention: str
    needs_ids: bool = False  # the inputs must carry `response_ids`
    warning: str = ""  # for the user, if the convention was a doubtful guess
    is_stateless: bool = False  # the script says that any number of processes may run it


def adapt(plugin: Script, kwargs: _Keywords, reward_type: str | None, convention: str) -> RewardFunction:
    """Wrap the plugin's function. With the convention `auto`, its signature decides how it is called.

    `reward_type` is what the config or the script says, if either does.
    """
    function = partial(plugin.load(), **kwargs)
    unwrapped = RewardFunction(function, reward_type or "batch", "easyr1")
    signature = _signature(plugin.load(), kwargs)
    if signature is None:
        return unwrapped
    parameters = _unbound_parameters(signature, kwargs)
    chosen = _guess_convention(signature, kwargs) if convention == "auto" else convention
    call_by_keyword = partial(_call_by_keyword, function, signature, kwargs)

    if chosen == "trl":
        if convention == "auto" and _takes_our_inputs(signature, kwargs) and _READS_OUR_FIELDS.search(plugin.source):
            warning = (
                f"{plugin.name} has TRL's signature, but its file looks like easyr1's, so it gets our inputs. "
                "Set worker.reward.convention to easyr1 or trl."
            )
            return replace(unwrapped, warning=warning)
        return _adapt_trl(call_by_keyword, plugin.source)
    if chosen == "verl":
        return _adapt_verl(call_by_keyword, parameters)
    if chosen == "pair":
        _check_arguments(plugin, signature, kwargs, positional=2)
        return _adapt_pair(function, parameters, reward_type)
    _check_arguments(plugin, signature, kwargs, positional=1)
    return unwrapped


# Reading the signature.


def _signature(function: Callable[..., Any], kwargs: _Keywords) -> Signature | None:
    """The signature to call the function by, or None for a compiled function that has none.

    A decorator may change the arguments, so the decorated function's signature counts only if the decorator names none.
    """
    outer = inner = None
    with suppress(ValueError):
        inner = inspect.signature(function)
        outer = inspect.signature(function, follow_wrapped=False)
    passes_through = outer is None or not _named_parameters(outer)
    if inner and passes_through and _guess_convention(inner, kwargs) != "easyr1":
        return inner
    return outer


def _guess_convention(signature: Signature, kwargs: _Keywords) -> str:
    """The convention that the signature suggests.

    A function that can take our inputs gets them, unless its first parameter is plainly another trainer's.
    """
    parameters = _unbound_parameters(signature, kwargs)
    has_verl_names = "solution_str" in parameters or "solution_strs" in parameters
    has_trl_names = ("completions" in parameters or "completion_ids" in parameters) and _takes_any_keyword(signature)

    if _takes_our_inputs(signature, kwargs):
        if has_verl_names and parameters[0].startswith("data_source"):
            return "verl"
        if has_trl_names and parameters[0] in ("prompts", "completions", "completion_ids"):
            return "trl"
        return "easyr1"
    if has_verl_names:
        return "verl"
    if has_trl_names:
        return "trl"
    if len(parameters) > 1 and _GROUND_TRUTH_NAME.fullmatch(parameters[1]):
        return "pair"
    if "prompts" in parameters and "completions" in parameters:
        return "trl"
    return "easyr1"


def _named_parameters(signature: Signature) -> list[str]:
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return [name for name, parameter in signature.parameters.items() if parameter.kind not in variadic]


def _unbound_parameters(signature: Signature, kwargs: _Keywords) -> list[str]:
    return [name for name in _named_parameters(signature) if name not in kwargs]


def _takes_any_keyword(signature: Signature) -> bool:
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in signature.parameters.values())


def _takes_our_inputs(signature: Signature, kwargs: _Keywords) -> bool:
    try:
        signature.bind(None, **kwargs)
    except TypeError:
        return False
    return True


def _check_arguments(plugin: Script, signature: Signature, kwargs: _Keywords, positional: int) -> None:
    """Raise a `UserError` unless the function accepts this many positional arguments, and the kwargs."""
    try:
        signature.bind(*[None] * positional, **kwargs)
    except TypeError as error:
        given = "the inputs as its first argument" if positional == 1 else "the response and the ground truth"
        message = (
            f"{plugin.key}_kwargs: {plugin.name}({', '.join(signature.parameters)}) in {plugin.path} is given "
            f"{given} and the keywords {list(kwargs)}: {error}."
        )
        if positional == 1 and "missing" in str(error):
            message += " If it takes a response and a ground truth, set worker.reward.convention=pair."
        raise UserError(message) from None


def _call_by_keyword(function: Callable[..., Any], signature: Signature, kwargs: _Keywords, offered: _Keywords) -> Any:
    """Call the function with those of the offered keywords that it accepts. The user's kwargs override them."""
    accepted = offered.keys() if _takes_any_keyword(signature) else offered.keys() & signature.parameters.keys()
    return function(**{name: offered[name] for name in accepted if name not in kwargs})


# Older EasyR1.


def _adapt_pair(function: Callable[..., Any], parameters: list[str], reward_type: str | None) -> RewardFunction:
    def score_batch(inputs: list[_Input]) -> Any:
        responses = [reward_input["response"] for reward_input in inputs]
        return function(responses, [reward_input["ground_truth"] for reward_input in inputs])

    def score_one(reward_input: _Input) -> Any:
        return function(reward_input["response"], reward_input["ground_truth"])

    has_plural_names = any(name.endswith(("s", "_list")) for name in parameters[:2])
    if reward_type == "batch" or (reward_type is None and has_plural_names):
        return RewardFunction(score_batch, "batch", "pair")
    return RewardFunction(score_one, "sequential", "pair")


# verl.


def _adapt_verl(call: Callable[[_Keywords], Any], parameters: list[str]) -> RewardFunction:
    def score_batch(inputs: list[_Input]) -> Any:
        per_response = [_verl_keywords(reward_input) for reward_input in inputs]
        plural = {f"{name}s": [keywords[name] for keywords in per_response] for name in per_response[0]}
        return _score_as_overall(call(plural))

    def score_one(reward_input: _Input) -> Any:
        return _score_as_overall(call(_verl_keywords(reward_input)))

    if "solution_strs" in parameters:
        return RewardFunction(score_batch, "batch", "verl")
    return RewardFunction(score_one, "sequential", "verl")


def _verl_keywords(reward_input: _Input) -> _Keywords:
    row = reward_input["row"]
    return {
        "solution_str": reward_input["response"],
        "ground_truth": reward_input["ground_truth"],
        "data_source": row.get("data_source"),
        "extra_info": row.get("extra_info") or {},
        **{name: reward_input[name] for name in _MEDIA if name in reward_input},
    }


def _score_as_overall(result: Any) -> Any:
    """Rename the key `score`, which verl trains on, to `overall`: in a dict, a list of them, or an awaitable."""
    if inspect.isawaitable(result):
        return _awaited_score_as_overall(result)
    if isinstance(result, list):
        return [_score_as_overall(scores) for scores in result]
    if isinstance(result, Mapping) and "overall" not in result and "score" in result:
        return {"overall" if name == "score" else name: value for name, value in result.items()}
    return result


async def _awaited_score_as_overall(result: Awaitable[Any]) -> Any:
    return _score_as_overall(await result)


# TRL.


def _adapt_trl(call: Callable[[_Keywords], Any], source: str) -> RewardFunction:
    reads_a_chat = bool(_READS_A_CHAT.search(source))

    def score_batch(inputs: list[_Input]) -> Any:
        return call(_trl_keywords(inputs, reads_a_chat))

    return RewardFunction(score_batch, "batch", "trl", needs_ids="completion_ids" in source)


def _trl_keywords(inputs: list[_Input], reads_a_chat: bool) -> _Keywords:
    """TRL's arguments, each a list with one item per response.

    A completion is a text, or a list of one message if the prompts are chats or the script reads it as one.
    """
    rows = [reward_input["row"] for reward_input in inputs]
    keywords: _Keywords = {"ground_truth": [reward_input["ground_truth"] for reward_input in inputs]}
    for column in dict.fromkeys(name for row in rows for name in row):
        if column not in ("prompt", "completion"):
            keywords[column] = [row.get(column) for row in rows]
    for name in _MEDIA:
        if name in inputs[0]:
            keywords[name] = [reward_input[name] for reward_input in inputs]
    if all("response_ids" in reward_input for reward_input in inputs):
        keywords["completion_ids"] = [reward_input["response_ids"] for reward_input in inputs]

    responses = [reward_input["response"] for reward_input in inputs]
    if reads_a_chat or any(_is_chat(reward_input) for reward_input in inputs):
        keywords["prompts"] = [_trl_messages(reward_input) for reward_input in inputs]
        keywords["completions"] = [[{"role": "assistant", "content": response}] for response in responses]
    else:
        keywords["prompts"] = [reward_input["prompt"] for reward_input in inputs]
        keywords["completions"] = responses
    keywords["trainer_state"] = SimpleNamespace(global_step=inputs[0]["step"])
    return keywords


def _is_chat(reward_input: _Input) -> bool:
    return len(reward_input["messages"]) > 1 or isinstance(reward_input["row"].get("prompt"), list)


def _trl_messages(reward_input: _Input) -> list[dict[str, Any]]:
    """The prompt's messages as TRL has them: without media, a message's content is a string and not a list of parts."""
    if reward_input["media"]:
        return reward_input["messages"]
    return [
        message | {"content": "".join(part["text"] for part in message["content"])}
        for message in reward_input["messages"]
    ]
