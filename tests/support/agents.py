"""Agents' scripts for whole runs."""

# It uses the plain openai client: images, tools, streaming, and the row's own media.
WORKFLOW = """
import base64, io
from PIL import Image

TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {}}}]

def picture(shade):
    buffer = io.BytesIO()
    Image.radial_gradient("L").resize((64, 64 + shade)).convert("RGB").save(buffer, "PNG")
    url = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}

async def run(task, client, sees=False):
    messages = list(task["messages"])
    first = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS, logprobs=True)
    assert len(first.choices[0].logprobs.content) == first.usage.completion_tokens
    text = first.choices[0].message.content
    observation = [{"type": "text", "text": "And now?"}, *[picture(int(task["answer"]))] * sees]
    messages += [first.choices[0].message.model_dump(), {"role": "user", "content": observation}]
    async for chunk in await client.chat.completions.create(model="other", messages=messages, tools=TOOLS, stream=True):
        text += chunk.choices[0].delta.content or ""
    return sum("a" <= c <= "z" for c in text) / 12
"""

ENVIRONMENT = """
import numpy as np

class Letters:
    \"""Rewards lower-case letters, for as many steps as the row's answer says, modulo 3.\"""

    def __init__(self, sees=False):
        self.sees = sees

    def observe(self):
        return [f"{self.left} left", *[np.full((64, 64, 3), 60 * self.left, np.uint8)] * self.sees]

    def reset(self, seed, options):
        self.left = self.steps = 1 + int(options["answer"]) % 3
        return self.observe(), {}

    def step(self, action):
        self.left -= 1
        letters = sum("a" <= c <= "z" for c in action)
        return self.observe(), letters / 6 / self.steps, self.left == 0, False, {"valid": letters > 0}
"""


def agent_settings(folder, source):
    (folder.folder / "agent.py").write_text(source)
    entry = "workflow=agent.py:run" if "async def run" in source else "environment=agent.py:Letters"
    settings = [f"worker.agent.{entry}", "worker.agent.runner_per_model=1", "worker.reward.reward_function=''"]
    return [*settings, "algorithm.adv_estimator=multi_step_grpo", "data.max_prompt_length=900"]
