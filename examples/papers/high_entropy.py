"""Beyond the 80/20 rule (arXiv 2506.01939): train only the tokens at which the policy is least sure.

Authors' code: github.com/Shenzhi-Wang/Beyond-the-80-20-Rule-RLVR at 6f5dda6f. It ranks the tokens of each micro-batch
during the update. Here they are ranked over the whole step before it, so the number of GPUs changes nothing.
"""

import math
from dataclasses import dataclass

import numpy as np

from easyr1.api import Plugin


@dataclass
class HighEntropy(Plugin):
    top_share: float = 0.2

    def advantages(self, groups, step):
        responses = [response for group in groups for response in group]
        entropies = np.concatenate([response.entropy for response in responses])
        threshold = np.sort(entropies)[-math.ceil(self.top_share * len(entropies))]
        kept_share = np.mean(entropies >= threshold)
        for response in responses:
            # The trainer divides by all tokens, and the paper by those that are kept.
            response.values["weight"] = (response.entropy >= threshold) / kept_share

    def loss(self, inputs, step):
        return inputs.policy_loss * inputs.values["weight"]
