"""Copies between the host and a GPU that the host does not wait for.

A plain `.to(device)` waits for every kernel queued so far, and the GPU then idles until Python has queued the next.
"""

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """The values on `device`. An array is always copied, so it may be read-only."""
    tensor = values if isinstance(values, Tensor) else torch.tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()  # from torch's pool, which reuses the buffer once the copy is done
    return tensor.to(device, non_blocking=True)
