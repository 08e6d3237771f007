"""Starting or joining a Ray cluster, and reserving the run's share of it."""

import logging
import os
import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from easyr1.cluster.local_ray import local_cluster
from easyr1.cluster.machine import LOOPBACK
from easyr1.config.schema import Config
from easyr1.messages import UserError, warn_once

_RESERVATION_SECONDS = 30


@contextmanager
def connected(config: Config) -> Iterator[None]:
    """Join the user's cluster if RAY_ADDRESS is set or several nodes are wanted. Otherwise start one for the run."""
    joins = bool(os.environ.get("RAY_ADDRESS")) or config.trainer.nnodes > 1
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if config.trainer.ray_timeline:
        os.environ.update(RAY_PROFILING="1", RAY_task_events_report_interval_ms="100")
    # Under `uv run`, Ray would upload the working folder, and start the workers in that copy.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    # Whoever reaches Ray can run code, and other users of a machine reach its loopback too.
    if joins:
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    else:
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray on loopback
        if "RAY_AUTH_TOKEN_PATH" not in os.environ:  # or Ray would write one into the daemons' home
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    if ray.is_initialized():
        yield
        return
    _reread_variables()
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with ExitStack() as cleanup:
        try:
            if joins:
                _join(config)
            else:
                address = cleanup.enter_context(local_cluster(config.world_size, LOOPBACK))
                home = {"env_vars": {"HOME": str(Path.home())}}  # the daemons have another
                ray.init(address, logging_level=logging.ERROR, runtime_env=home, _node_ip_address=LOOPBACK)
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would exit without saving
            yield
        finally:
            if config.trainer.ray_timeline and ray.is_initialized():
                ray.timeline(config.trainer.ray_timeline)
            ray.shutdown()


def _reread_variables() -> None:
    """Ray reads its variables when it is imported, and the calling program may have done that before we set them."""
    import ray
    from ray._private import ray_constants

    ray._config.initialize("")
    for constant, variable in {
        "ENABLE_RAY_CLUSTER": "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "RAY_ENABLE_UV_RUN_RUNTIME_ENV",
    }.items():
        setattr(ray_constants, constant, ray_constants.env_bool(variable, getattr(ray_constants, constant)))


def _join(config: Config) -> None:
    import ray

    try:
        ray.init(address="auto", logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError as error:
        raise UserError(
            "This command and the Ray cluster share no token. Export RAY_AUTH_MODE=token and the same RAY_AUTH_TOKEN "
            "here, and before each `ray start`. To join a cluster that has none, export RAY_AUTH_MODE=disabled."
        ) from error
    except ConnectionError as error:
        raise UserError(
            f"trainer.nnodes={config.trainer.nnodes} needs a running Ray cluster, and none answered. Run `ray start "
            "--head` here and `ray start --address=HEAD:6379` on the other machines, or set RAY_ADDRESS. "
            "Each needs the same RAY_AUTH_MODE and RAY_AUTH_TOKEN as this command."
        ) from error


@contextmanager
def reserved(config: Config) -> Iterator[Any]:
    """Reserve a placement group with one bundle per node. It fails at once where Ray would wait for more machines."""
    import ray

    nodes, per_node = config.trainer.nnodes, config.trainer.n_gpus_per_node
    resource = "GPU" if config.trainer.device == "cuda" else "CPU"
    counts = [int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]
    wanted = f"trainer.nnodes={nodes} with trainer.n_gpus_per_node={per_node}"
    if sum(count >= per_node for count in counts) < nodes:
        raise UserError(
            f"{wanted} needs more than Ray has: its nodes have {counts} {resource}s. Lower them, or add nodes."
        )
    if resource == "GPU" and sum(counts) > config.world_size and nodes > 1:
        warn_once(f"{sum(counts) - config.world_size} of the cluster's {sum(counts)} GPUs stay unused: see {wanted}.")
    group = ray.util.placement_group([{resource: per_node}] * nodes, strategy="STRICT_SPREAD")
    try:
        if not group.wait(_RESERVATION_SECONDS):
            raise UserError(f"{wanted}: other jobs hold the cluster's {resource}s. See `ray status`.")
        yield group
    finally:
        ray.util.remove_placement_group(group)
