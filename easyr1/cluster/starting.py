"""Starting the workers that a config asks for, and ending them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext

from easyr1.cluster.executor import InProcess
from easyr1.cluster.ray_cluster import connected, reserved
from easyr1.cluster.separate import SeparateWorkers
from easyr1.cluster.worker import WorkerSpec
from easyr1.cluster.workers import Workers
from easyr1.config.schema import Config


def cluster_for(config: Config) -> AbstractContextManager[None]:
    """It outlives any one set of workers, so that they can be restarted."""
    return connected(config) if config.world_size > 1 else nullcontext()


@contextmanager
def started_workers(spec: WorkerSpec) -> Iterator[Workers]:
    config = spec.config
    if config.world_size == 1:
        with closing(InProcess(spec)) as executor:
            yield Workers(config, executor)
        return
    from easyr1.cluster.ray_executor import RayExecutor

    with reserved(config) as group, closing(RayExecutor(spec, group, range(config.learner_ranks))) as learners:
        if config.worker.hybrid_engine:
            learners.wait_ready()
            yield Workers(config, learners)
            return
        places = range(config.learner_ranks, config.world_size)
        with closing(SeparateWorkers(config, learners, lambda: RayExecutor(spec, group, places, learners))) as workers:
            learners.wait_ready()  # both sides load at once
            workers.engines.executor.wait_ready()
            yield workers
