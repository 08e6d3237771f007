"""Each measurement gets a process of its own, so that none inherits another's heap or caches."""

import importlib
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor


def _call(module: str, function: str, *arguments: object) -> tuple:
    result = getattr(importlib.import_module(f"benchmark.{module}"), function)(*arguments)
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def in_fresh_process(*what: object) -> tuple:
    """`module, function, *arguments`. Returns the result, and the peak resident memory in GB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, *what).result()
