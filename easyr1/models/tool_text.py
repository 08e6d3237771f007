"""Tools and their calls as plain text, for a chat template that would drop them, as most vision models' do."""

import json
from typing import Any

from easyr1.records import Message

_TOOL_GUIDE = (
    "You can use these tools:\n<tools>\n{}\n</tools>\nTo use one, write "
    '<tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call> with JSON inside.'
)


def with_tools_as_text(messages: list[Message], tools: list[Any]) -> list[Message]:
    """The messages with tool calls and results written as text, and with `tools` described in the system prompt."""
    rewritten = []
    for message in messages:
        role, parts = message["role"], message["content"]
        for call in message.get("tool_calls", []):
            parts = [*parts, _text(f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>")]
        if role == "tool":
            role, parts = "user", [_text("<tool_response>\n"), *parts, _text("\n</tool_response>")]
        rewritten.append({"role": role, "content": parts})
    if not tools:
        return rewritten
    guide = _TOOL_GUIDE.format("\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools))
    if rewritten[0]["role"] == "system":
        return [{"role": "system", "content": [*rewritten[0]["content"], _text(f"\n\n{guide}")]}, *rewritten[1:]]
    return [said("system", guide), *rewritten]


def said(role: str, text: str) -> Message:
    """A message that holds only this text."""
    return {"role": role, "content": [_text(text)]}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
