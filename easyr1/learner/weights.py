"""The actor's tensors under transformers' names, for the engine and for checkpoints."""

from collections.abc import Iterator

import torch
from torch import Tensor

from easyr1.config.schema import LoraConfig
from easyr1.learner.lora import is_adapter, plain_name
from easyr1.learner.policy import Policy
from easyr1.learner.sharding import gathered

Manifest = list[tuple[str, torch.Size, torch.dtype]]


class Weights:
    def __init__(self, policy: Policy, lora: LoraConfig) -> None:
        self.policy, self.lora = policy, lora
        # Taken while sharded: during a pass, the modules hold the gathered tensors instead.
        self.parameters = {plain_name(name): each for name, each in policy.model.named_parameters()}
        self.trainable = {name: each for name, each in self.parameters.items() if each.requires_grad}
        persistent = policy.model.state_dict().keys()
        self._buffer_names = [name for name, _ in policy.model.named_buffers() if name in persistent]

    @property
    def buffers(self) -> dict[str, Tensor]:
        return {name: self.policy.model.get_buffer(name) for name in self._buffer_names}

    def to_save(self) -> dict[str, Tensor]:
        return dict(self.trainable) if self.lora.rank else self.parameters | self.buffers

    def manifest(self, dtype: torch.dtype) -> Manifest:
        """What `stream` yields, in its order."""
        weights = [(name, each.shape, dtype) for name, each in self.parameters.items() if not is_adapter(name)]
        return weights + [(name, each.shape, each.dtype) for name, each in self.buffers.items()]

    def stream(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Every weight, whole, one at a time, with any adapter folded in. All ranks must read it to the end.

        Frozen weights go too, since a sleeping engine keeps none.
        """
        device = self.policy.ranks.device
        for name, parameter in self.parameters.items():
            module = name.removesuffix(".weight")
            if f"{module}.lora_A.weight" in self.parameters:
                down, up = (gathered(self.parameters[f"{module}.lora_{x}.weight"], device, torch.float32) for x in "AB")
                base = gathered(parameter, device, torch.float32)
                yield name, torch.addmm(base, up, down, alpha=self.lora.alpha / self.lora.rank).to(dtype)
            elif not is_adapter(name):
                yield name, gathered(parameter, device, dtype)
        yield from ((name, buffer.to(device)) for name, buffer in self.buffers.items())
