"""NoisyRollout (arXiv 2504.13055): half of a group is sampled from a noisy image, and all is trained on the clean one.

Authors' code: github.com/NUS-TRAIL/NoisyRollout at 09347dd. As there, nothing corrects for the other image.
Unlike there, `worker.rollout.n` counts both halves, and the noise is added to the image as the model sees it.
"""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy.special import expit

from easyr1.api import Plugin

BETAS = 1e-5 + (5e-3 - 1e-5) * expit(np.linspace(-6, 6, 1000))
SIGNAL = np.cumprod(1 - BETAS)  # the share of the image's variance that is left at each index of the diffusion


def noisy(image, index, rng):
    pixels = np.asarray(image) / 255
    mixed = math.sqrt(SIGNAL[index]) * pixels + math.sqrt(1 - SIGNAL[index]) * rng.standard_normal(pixels.shape)
    return Image.fromarray((255 * mixed.clip(0, 1)).round().astype(np.uint8))


@dataclass
class NoisyRollout(Plugin):
    strength: int = 500  # the diffusion's index at the start, below 1,000
    midpoint: int = 40
    steepness: float = 30.0

    async def rollout(self, prompt, policy, step):
        index = int(self.strength * expit(-self.steepness * (step.number - self.midpoint) / step.total))
        distorted = prompt.map_pictures(lambda image: noisy(image, index, step.rng))
        # Both start now, and generate side by side.
        from_clean = policy.generate(prompt, policy.n - policy.n // 2)
        from_noisy = policy.generate(distorted, policy.n // 2)
        responses = await from_clean + await from_noisy
        for response in responses:
            response.values["noisy"] = response.prompt is distorted
            response.prompt = prompt
        return responses
