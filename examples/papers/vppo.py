"""VPPO (arXiv 2510.09285): train the tokens that depend most on the image, and favour the responses that do.

Authors' code: github.com/huaixuheqing/VPPO-RL at a23c54b. Unlike there, a group shares one mask, so the view costs one
prompt and not one per response. The responses' scales are normalised over the whole step, and not over one GPU's share.
"""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from easyr1.api import Plugin


def masked(image, patch, share, rng):
    """A copy in which each square of `patch` pixels is black with the probability `share`."""
    kept = rng.random((math.ceil(image.height / patch), math.ceil(image.width / patch))) >= share
    pixels = kept.repeat(patch, 0).repeat(patch, 1)[: image.height, : image.width, None]
    return Image.fromarray(np.asarray(image) * pixels)


@dataclass
class Vppo(Plugin):
    top_share: float = 0.4  # of each response's tokens keep their policy loss
    least_scale: float = 0.9  # of the advantage of the response that depends least on the image
    entropy_penalty: float = 0.06
    mask_share: float = 0.5
    patch: int = 14

    def views(self, prompt, step):
        return {"masked": prompt.map_pictures(lambda image: masked(image, self.patch, self.mask_share, step.rng))}

    def advantages(self, groups, step):
        responses = [response for group in groups for response in group]
        for response in responses:
            gap = (response.views["masked"] - response.old_log_probs).clip(-20, 20)
            dependence = (np.expm1(gap) - gap).clip(max=10)
            rank = np.argsort(-dependence, kind="stable").argsort()
            response.values |= {"dependence": dependence, "kept": rank < math.ceil(self.top_share * len(rank))}
        means = np.array([response.values["dependence"].mean() for response in responses])
        if np.ptp(means) > 0:  # else no row has a picture
            scaled = (means - means.min()) / np.ptp(means)
            for response, own in zip(responses, scaled, strict=True):
                response.advantages *= self.least_scale + (1 - self.least_scale) * own / scaled.mean()

    def loss(self, inputs, step):
        return inputs.policy_loss * inputs.values["kept"] - self.entropy_penalty * inputs.log_probs
