"""Pixels in Ray's object store. It frees them when the last handle goes, or when the process that put them dies."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import ray


@dataclass(frozen=True)
class RayPixels:
    reference: Any

    @classmethod
    def put(cls, array: np.ndarray) -> "RayPixels":
        return cls(ray.put(array))

    @classmethod
    def put_through(cls, owner: Any, array: np.ndarray) -> "RayPixels":
        return ray.get(owner.put.remote(array))

    def get(self) -> np.ndarray:
        return ray.get(self.reference)


class PixelOwner:
    """An actor that puts pixels for a node's separate engines. Training still reads them after an engine has died."""

    def put(self, array: np.ndarray) -> RayPixels:
        return RayPixels.put(array)
