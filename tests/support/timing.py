"""Times for `make gpu-check`'s table. No test asserts anything about them."""

import statistics
import time

import torch

from tests.support.simulated_gpu import sized


def milliseconds(work, repeats=5):
    """The median, after one call of warm-up."""
    times = []
    for _ in range(1 + sized(repeats, 1)):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def beside_plain(fast, plain):
    return f"{milliseconds(fast):.1f} ms, and {milliseconds(plain):.1f} ms plain"
