"""Settings of the host's memory management that cost a run time by default."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from glibc's malloc.h


@contextmanager
def importing_torch() -> Iterator[None]:
    """Pause the garbage collector. It would scan the million objects that the imports make, again and again."""
    if "torch" in sys.modules or not gc.isenabled():  # the process is a caller's
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # they last as long as the process
        gc.enable()
        atexit.register(gc.unfreeze)  # or they are never freed, and Triton lists its own as leaked


def use_huge_pages() -> None:
    """Back large tensors with huge pages. Otherwise their page faults can cost half an update on a CPU.

    Call it before torch is imported. Workers that this process starts inherit it.
    """
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_freed_memory() -> None:
    """Stop malloc from returning memory to the system. The heap stays at its peak, and the next step reuses it."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, -1)
