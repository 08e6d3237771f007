"""One episode of a Gymnasium-style environment. It reaches the policy as any workflow does, through the endpoint."""

import base64
import contextlib
import io
import json
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from easyr1.config.schema import AgentConfig

Parts = list[dict[str, Any]]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy must not get loopback's traffic


def play(make: Callable[..., Any], config: AgentConfig, task: dict[str, Any], seed: int, url: str, key: str) -> Any:
    """Returns the episode's scores, as a workflow would. `task` is the row, and its prompt as `messages`."""
    opening = task.pop("messages")
    environment = make(**config.kwargs)
    with contextlib.closing(environment) if hasattr(environment, "close") else contextlib.nullcontext():
        observation, _ = _unpacked(environment.reset(seed=seed, options=task), "reset", "observation, info")
        past: list[tuple[Parts, str]] = []
        result: dict[str, Any] = {"overall": 0.0, "invalid_turns": []}
        for turn in range(config.max_turns):
            seen = _parts(observation)
            action = _ask(_messages(opening, past, seen, config.history), url, key, may_end=turn > 0)
            if action is None:
                break
            names = "observation, reward, terminated, truncated, info"
            observation, reward, terminated, truncated, info = _unpacked(environment.step(action), "step", names)
            past.append((seen, action))
            result |= {**info.get("scores", {}), "overall": result["overall"] + float(reward)}
            if not info.get("valid", True):
                result["invalid_turns"].append(turn)
            if terminated or truncated:
                break
    return result


def _unpacked(result: Any, method: str, names: str) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != names.count(",") + 1 or not isinstance(result[-1], dict):
        raise TypeError(f"The environment's {method} must return ({names}), but gave {result!r:.80}.")
    return result


def _messages(opening: list[Any], past: list[tuple[Parts, str]], seen: Parts, history: int | None) -> list[Any]:
    """The first observation that is shown joins the row's prompt."""
    shown = past if history is None else past[max(0, len(past) - history) :]
    chat = [
        message
        for parts, action in shown
        for message in ({"role": "user", "content": parts}, {"role": "assistant", "content": action})
    ]
    first, *rest = [*chat, {"role": "user", "content": seen}]
    instruction = opening[-1]["content"]
    instruction = _parts(instruction) if isinstance(instruction, str) else instruction
    return [*opening[:-1], {"role": "user", "content": [*instruction, *_parts("\n"), *first["content"]]}, *rest]


def _parts(observation: Any) -> Parts:
    if isinstance(observation, list | tuple):
        return [part for each in observation for part in _parts(each)]
    if isinstance(observation, str):
        return [{"type": "text", "text": observation}]
    if isinstance(observation, np.ndarray) and observation.dtype == np.uint8 and observation.ndim in (2, 3):
        observation = Image.fromarray(observation)
    if not isinstance(observation, Image.Image):
        raise TypeError(
            f"An observation is text, a PIL image, a uint8 array or a list of them, not {observation!r:.80}."
        )
    buffer = io.BytesIO()
    observation.save(buffer, "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}]


def _ask(messages: list[Any], url: str, key: str, may_end: bool) -> str | None:
    """None if the prompt no longer fits, which ends the episode with the reward that it has."""
    body = json.dumps({"messages": messages}).encode()
    request = urllib.request.Request(f"{url}/chat/completions", body, {"Authorization": f"Bearer {key}"})
    try:
        with _DIRECT.open(request) as response:
            return json.load(response)["choices"][0]["message"]["content"] or ""
    except urllib.error.HTTPError as refusal:
        error = json.load(refusal)["error"]
    if may_end and error["code"] == "context_length_exceeded":
        return None
    raise ValueError(error["message"])
