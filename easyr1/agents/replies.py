"""From a sampled text to the assistant's message."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

_TOOL_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)  # the last may be unclosed


@dataclass(frozen=True)
class Reply:
    content: str | None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # each {"name": ..., "arguments": {...}}


def parse_reply(text: str, reasons: bool, calls_tools: bool) -> Reply:
    """`reasons` is the deepseek_r1 parser, and `calls_tools` the hermes one."""
    reasoning = None
    if reasons:
        before, closed, text = text.partition("</think>")
        reasoning = before.split("<think>", 1)[-1]
        if not closed:
            return Reply(None, reasoning)
    if calls_tools and (calls := _tool_calls(text)):
        return Reply(text.partition("<tool_call>")[0] or None, reasoning, calls)
    return Reply(text, reasoning)


def _tool_calls(text: str) -> list[dict[str, Any]]:
    """None at all if one is malformed, so that the agent sees the whole text."""
    try:
        calls = [json.loads(block) for block in _TOOL_CALL.findall(text)]
        calls = [{"name": call["name"], "arguments": call["arguments"]} for call in calls]
    except (ValueError, KeyError, TypeError, RecursionError):
        return []
    return calls if all(isinstance(call["name"], str) for call in calls) else []
