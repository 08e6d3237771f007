"""PAPO (arXiv 2507.06448): push the policy's log-probs away from those that it gives with a masked image.

Authors' code: github.com/MikeWangWZHL/PAPO at fb63bf4. As there, the masked view has no gradient by default, so its
entropy term only shifts the loss. `views_have_gradient` is their RECOMPUTE_AUG_LOG_PROBS.
Unlike there, a video's frames are masked too, and the patches are those of the image as the model sees it.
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
class Papo(Plugin):
    gamma: float = 0.02  # weight of the perception term
    eta: float = 0.0  # weight of the two entropy terms
    mask_share: float = 0.6
    patch: int = 14
    views_have_gradient: bool = False

    def views(self, prompt, step):
        return {"masked": prompt.map_pictures(lambda image: masked(image, self.patch, self.mask_share, step.rng))}

    def loss(self, inputs, step):
        gap = (inputs.views["masked"] - inputs.log_probs).clamp(-20, 20)
        perception = (gap.exp() - gap - 1).clamp(max=10)  # a sample of KL(clean || masked)
        entropies = -inputs.log_probs - inputs.views["masked"]
        return inputs.policy_loss - self.gamma * perception + self.eta * entropies, {"perception_kl": perception}
