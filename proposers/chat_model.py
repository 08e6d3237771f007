"""A WebRL proposer that asks a model behind an OpenAI-compatible URL for tasks like those that failed.

    proposer_kwargs: {url: "http://localhost:8000/v1", model: my-model, columns: [prompt, answer]}

The key is read from the environment, since the config is written to logs.
"""

import asyncio
import contextlib
import json
import os
import random
import warnings
from collections.abc import Sequence
from typing import Any

from openai import APIConnectionError, AsyncOpenAI, InternalServerError, RateLimitError

GUIDE = (
    "An agent failed at the tasks below, one JSON object per line. Write {count} new tasks for it to practise on: "
    "varied, solvable in the same setting, and about as hard. Reply with one JSON object per line, with the same keys."
)
EXAMPLES_PER_CALL = 10
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 16.0  # seconds between attempts


async def propose(
    failures: list[dict[str, Any]],
    count: int,
    seed: int,
    url: str,
    model: str,
    columns: Sequence[str] = ("prompt",),
    guide: str = GUIDE,
    api_key_env: str = "PROPOSER_API_KEY",
    seconds: float = 300.0,
) -> list[dict[str, Any]]:
    """Ask the model for up to `count` new rows.

    The model writes `columns`. The other columns are the row's setting, which is copied from the failed rows that the
    model was shown. `seconds` includes retries. A call that fails costs its own rows, and raises only if all do.
    """
    if not str(url).startswith(("http://", "https://")):  # given nothing, the client would pick a host of its own
        raise ValueError(f"Set proposer_kwargs.url to the model's address, ending in /v1. It is {url!r}.")
    rng = random.Random(seed)

    def other_columns(row: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in row.items() if name not in columns}

    async def ask(client: AsyncOpenAI, setting: dict[str, Any], wanted: int) -> list[dict[str, Any]]:
        """One call: show failed rows that have this setting, and read up to `wanted` new ones."""
        same_setting = [row for row in failures if other_columns(row) == setting]
        shown = rng.sample(same_setting, min(len(same_setting), EXAMPLES_PER_CALL))
        lines = "\n".join(json.dumps({name: row[name] for name in columns}, ensure_ascii=False) for row in shown)
        messages = [
            {"role": "system", "content": guide.replace("{count}", str(wanted))},
            {"role": "user", "content": lines},
        ]
        reply = await complete(client, seconds, model=model, messages=messages, seed=rng.randrange(2**31))
        return [setting | task for task in tasks_in(reply, columns)[:wanted]]

    sizes = [min(EXAMPLES_PER_CALL, count - start) for start in range(0, count, EXAMPLES_PER_CALL)]
    async with AsyncOpenAI(base_url=url, api_key=os.environ.get(api_key_env) or "none", timeout=seconds) as client:
        calls = [ask(client, other_columns(rng.choice(failures)), size) for size in sizes]
        results = await asyncio.gather(*calls, return_exceptions=True)
    answers = [result for result in results if isinstance(result, list)]
    if errors := [result for result in results if isinstance(result, BaseException)]:
        if not answers:
            raise errors[0]
        warnings.warn(f"{len(errors)} of the proposer's {len(results)} calls failed: {errors[0]}", stacklevel=1)
    unique = {json.dumps(row, sort_keys=True): row for rows in answers for row in rows if row not in failures}
    return list(unique.values())


async def complete(client: AsyncOpenAI, seconds: float, **request: Any) -> str:
    """The model's reply. While the server is down or busy, ask again until `seconds` have passed."""
    problem, pause = "It did not reply.", FIRST_PAUSE
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while True:
                try:  # the client itself tries three times, and honours Retry-After
                    completion = await client.chat.completions.create(**request)
                    return completion.choices[0].message.content or ""
                except (APIConnectionError, InternalServerError, RateLimitError) as error:
                    problem = f"The last error: {error}"
                await asyncio.sleep(pause)
                pause = min(2 * pause, LONGEST_PAUSE)
    raise TimeoutError(f"The model gave no answer in {seconds:g} s (see proposer_kwargs.seconds). {problem}")


def tasks_in(reply: str, columns: Sequence[str]) -> list[dict[str, Any]]:
    """The JSON objects in a reply, one per line, that have all the columns. Other lines are skipped."""
    tasks = []
    for line in reply.splitlines():
        try:
            task = json.loads(line.strip().rstrip(","))
        except ValueError:
            continue
        if isinstance(task, dict) and set(columns) <= task.keys():
            tasks.append({name: task[name] for name in columns})
    return tasks
