"""Real ranks that start quickly: each is forked from a server that has made the slow imports once."""

import multiprocessing

import torch.multiprocessing as mp


def spawn(function, arguments, ranks):
    """Runs `function(rank, *arguments)` in each."""
    multiprocessing.set_forkserver_preload(["tests.conftest"])
    mp.start_processes(function, arguments, nprocs=ranks, start_method="forkserver")
