"""Vision-SR1 (arXiv 2508.19652): reward a description of the image from which the policy can answer without seeing it.

Authors' code: github.com/zli12321/Vision-SR1 at 4480e08. Unlike there, the run's own reward grades both answers, and a
response without a description earns nothing. Their code passes the whole response on then, with its answer in it.
"""

import re
from dataclasses import dataclass

from easyr1.api import Plugin


@dataclass
class VisionSr1(Plugin):
    weight: float = 1.0  # of the second answer's accuracy
    pattern: str = r"<description>(.+?)</description>"

    async def rollout(self, prompt, policy, step):
        responses, second_passes = await policy.generate(prompt), {}
        has_pictures = bool(prompt.images or prompt.videos)
        for response in responses:
            response.scores["self_reward"] = 0.0
            if has_pictures and (found := re.search(self.pattern, response.text, re.DOTALL)):
                question = {"role": "user", "content": f"Description of the image: {found[1]}\n\n{prompt.text}"}
                second_passes[response] = policy.generate(prompt.replace(messages=[question], images=[], videos=[]), 1)
        for response, second_pass in second_passes.items():
            for answer in await second_pass:  # none if the reward has failed on it
                response.scores["self_reward"] = answer.scores.get("accuracy", answer.reward)
                response.reward += self.weight * response.scores["self_reward"]
        return responses
