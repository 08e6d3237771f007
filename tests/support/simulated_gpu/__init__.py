"""A simulated CUDA device with real values, on which the code that only a GPU reaches can run.

Its tensors are CPU tensors whose storage is marked. Python sees them on `cuda:0`, and torch's C++ sees the CPU, so
autograd, FSDP2 and gloo work as they are. Work runs at once, but the order that streams promise is checked.

    card.py      memory and streams
    dispatch.py  what each operator checks, and where its results land
    tensors.py   `.device`, `.to()` and the factories
    kernels.py   the operators that have no CPU kernel
    runtime.py   `torch.cuda`, NCCL and `torch.compile`
    path/        nvidia-smi, and the hook for Ray's workers

Libraries cache what they learn about the machine, so it cannot be uninstalled. Its tests get their own process.
"""

import os
from functools import cache
from pathlib import Path

SIMULATED = bool(os.environ.get("SIMULATED_GPU"))
ON_PATH = Path(__file__).with_name("path")
# For `Project.command`, whose driver and workers then have the device too.
COMMAND_ENV = {"PYTHONPATH": f"{ON_PATH.parents[3]}{os.pathsep}{ON_PATH}"} if SIMULATED else {}


def sized(real, simulated):
    """A size for a test: the simulated device is a CPU, and cannot take a real model's."""
    return simulated if SIMULATED else real


@cache
def install_if_asked():
    """With SIMULATED_GPU=1, give this process the device. Operators are checked on the calling thread only."""
    if SIMULATED:
        from tests.support.simulated_gpu import dispatch, runtime, tensors

        runtime.install()
        tensors.install()
        dispatch.CHECKS.__enter__()
