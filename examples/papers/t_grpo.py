"""T-GRPO, from Video-R1 (arXiv 2503.21776): a bonus for right answers, if the frames' order helps to find them.

Authors' code: github.com/tulerfeng/Video-R1 at 59d65c3. As there, and unlike in the paper, the comparison has a factor
of 0.8. Unlike there, the advantages are those of `algorithm.adv_estimator`, and so divide by s + 1e-6, not s + 1e-4.
"""

from dataclasses import dataclass

import numpy as np

from easyr1.api import Plugin


def accuracy(response):
    return response.scores.get("accuracy", response.reward)


@dataclass
class TGrpo(Plugin):
    bonus: float = 0.3
    factor: float = 0.8
    length_bonus: float = 0.2  # for right answers of the lengths below, if a group has two or more right ones
    min_tokens: int = 320
    max_tokens: int = 512

    async def rollout(self, prompt, policy, step):
        ordered, videos = policy.generate(prompt), prompt.videos
        shuffled_videos = [[frames[index] for index in step.rng.permutation(len(frames))] for frames in videos]
        shuffled = policy.generate(prompt.replace(videos=shuffled_videos), policy.n // 2 if videos else 0)
        responses, graded_only = await ordered, await shuffled
        right = [response for response in responses if accuracy(response) > 0.1]
        order_helps = bool(right and graded_only) and (
            np.mean([*map(accuracy, responses)]) >= self.factor * np.mean([*map(accuracy, graded_only)])
        )
        for response in right:
            is_well_sized = len(right) >= 2 and self.min_tokens <= len(response.tokens) <= self.max_tokens
            response.values["order_helps"] = order_helps
            response.reward += self.bonus * order_helps + self.length_bonus * is_well_sized
        return responses
