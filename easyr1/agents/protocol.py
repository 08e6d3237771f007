"""OpenAI's chat completions, as they are on the wire."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from easyr1.agents.replies import Reply
from easyr1.messages import warn_once
from easyr1.records import Medium, Message, Turn

TASK_MEDIUM = "task:"  # the URL of a row's own medium, before its index
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# The learner scores one distribution, so a call that sampled from another would give a wrong gradient.
_SET_BY_THE_RUN = ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty", "logit_bias")


class Refused(Exception):
    """The call gets status 400."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]  # a medium's part also holds its "digest"
    media: list[Medium]
    tools: list[Any]
    parses_tools: bool
    n: int
    max_tokens: int | None
    stop: list[str]


class Choice(NamedTuple):
    turn: Turn
    reply: Reply
    number: int  # of the turn in its episode


def read_request(body: Any, load: Callable[[str], Medium]) -> ChatRequest:
    """`load` turns a URL into a medium."""
    if not isinstance(body, dict) or not isinstance(body.get("messages"), list) or not body["messages"]:
        raise Refused("The body must be a JSON object with a list of `messages`.")
    if body.get("tool_choice") not in (None, "auto", "none"):
        raise Refused("`tool_choice` must be auto or none: a forced choice is not a sample of the policy.")
    if body.get("response_format") not in (None, {"type": "text"}):
        raise Refused("`response_format` must be text: constrained output is not a sample of the policy.")
    if ignored := [name for name in _SET_BY_THE_RUN if body.get(name) is not None]:
        warn_once(f"The agent sets {', '.join(ignored)}, which has no effect: worker.rollout decides how to sample.")
    stop = [body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop") or []
    if not isinstance(stop, list) or not all(isinstance(each, str) and each for each in stop):
        raise Refused("`stop` must be a string or a list of strings.")
    media: list[Medium] = []
    try:
        messages = [_message(each, load, media) for each in body["messages"]]
        tools = [{"type": "function", "function": dict(each["function"])} for each in body.get("tools") or []]
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise Refused(f"The messages or tools are not in OpenAI's format: {error!r}.") from None
    limit = _count(body, "max_completion_tokens") or _count(body, "max_tokens")
    return ChatRequest(messages, media, tools, body.get("tool_choice") != "none", _count(body, "n") or 1, limit, stop)


def _count(body: dict[str, Any], name: str) -> int | None:
    if (value := body.get(name)) is not None and (type(value) is not int or value < 1):
        raise Refused(f"`{name}` must be a whole number from 1 up.")
    return value


def _message(given: dict[str, Any], load: Callable[[str], Medium], media: list[Medium]) -> Message:
    content, parts = given.get("content") or "", []
    listed: list[Any] = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for part in listed:
        if (kind := part["type"]) == "text":
            parts.append({"type": "text", "text": part["text"].encode().decode()})  # refuses what is not valid text
        elif kind in ("image_url", "video_url"):
            media.append(load(part[kind] if isinstance(part[kind], str) else part[kind]["url"]))
            parts.append({"type": media[-1].shape.kind, "digest": media[-1].digest})
        else:
            raise Refused(f"A message's content is text and image_url parts, not {kind!r}.")
    message = {"role": _ROLES[given["role"]], "content": parts}
    message |= {name: given[name] for name in ("name", "tool_call_id", "reasoning_content") if given.get(name)}
    if calls := given.get("tool_calls"):  # chat templates take the arguments as an object
        functions = (
            {"name": c["function"]["name"], "arguments": json.loads(c["function"]["arguments"])} for c in calls
        )
        message["tool_calls"] = [{"type": "function", "function": each} for each in functions]
    return message


def wire_messages(messages: list[Message]) -> list[dict[str, Any]]:
    """A row's prompt as an agent can send it back. Its media go by reference, and are not decoded again."""
    written, media = [], 0
    for message in messages:
        parts: list[Any] = []
        for part in message["content"]:
            kind = f"{part['type']}_url"
            if part["type"] == "text":
                parts.append({"type": "text", "text": part["text"]})
            else:
                parts.append({"type": kind, kind: {"url": f"{TASK_MEDIUM}{media}"}})
            media += part["type"] != "text"
        plain = all(part["type"] == "text" for part in parts)
        written.append(message | {"content": "".join(p["text"] for p in parts) if plain else parts})
        if calls := message.get("tool_calls"):
            written[-1]["tool_calls"] = [_wire_call(call) for call in calls]
    return written


def _wire_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def completion(body: dict[str, Any], choices: list[Choice], spell: Callable[[int], str]) -> dict[str, Any]:
    """`spell` gives a token's text."""
    prompt, sampled = choices[0].turn.prompt.ids, sum(len(choice.turn.ids) for choice in choices)
    return {
        "id": f"chatcmpl-{choices[0].number}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": str(body.get("model")),
        "choices": [
            _choice(index, each, spell if body.get("logprobs") else None) for index, each in enumerate(choices)
        ],
        "usage": {"prompt_tokens": len(prompt), "completion_tokens": sampled, "total_tokens": len(prompt) + sampled},
        "prompt_token_ids": prompt.tolist(),
    }


def _choice(index: int, choice: Choice, spell: Callable[[int], str] | None) -> dict[str, Any]:
    turn, reply = choice.turn, choice.reply
    message: dict[str, Any] = {"role": "assistant", "content": reply.content}
    if reply.reasoning is not None:
        message["reasoning_content"] = reply.reasoning
    for place, call in enumerate(reply.tool_calls):
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        entry = {"id": f"call_{choice.number}_{place}", "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(entry)
    reason = "tool_calls" if reply.tool_calls else turn.finish_reason
    written = {"index": index, "message": message, "finish_reason": reason, "token_ids": turn.ids.tolist()}
    if spell:
        pairs = zip(turn.ids.tolist(), turn.log_probs.tolist(), strict=True)
        written["logprobs"] = {"content": [{"token": spell(t), "logprob": p, "top_logprobs": []} for t, p in pairs]}
    return written


def events(body: dict[str, Any], whole: dict[str, Any]) -> Iterator[str]:
    """A finished completion as server-sent events."""
    frame = {name: whole[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks: list[dict[str, Any]] = []
    for choice in whole["choices"]:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": place} for place, call in enumerate(delta["tool_calls"])]
        extras = {name: choice[name] for name in ("logprobs", "token_ids") if name in choice}
        chunks.append({"choices": [{"index": choice["index"], "delta": delta, "finish_reason": None, **extras}]})
        chunks.append({"choices": [{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}]})
    if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
        chunks.append({"choices": [], "usage": whole["usage"]})
    yield from (f"data: {json.dumps(frame | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"
