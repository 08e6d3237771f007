"""A Ray cluster for one run on one machine.

A supervised child starts it. Ray's daemons die with their parent, but after a SIGKILL their own agents would live on.
"""

import logging
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from easyr1.messages import UserError
from easyr1.supervisor.child import TrainerConnection
from easyr1.supervisor.process import SupervisedProcess


@contextmanager
def local_cluster(workers: int, host: str) -> Iterator[str]:
    """Yield the address of a new cluster that listens on `host`. It ends with the block, or with this process."""
    with tempfile.TemporaryDirectory(prefix="easyr1-ray-", dir="/tmp") as scratch:
        child = SupervisedProcess(__name__)
        try:
            child.send((workers, host, Path(scratch)))
            try:
                address = child.receive()["address"]
            except ConnectionError:
                raise UserError(f"Ray did not start. {child.explain_death().reason} See its error above.") from None
            yield address
        finally:
            child.kill()


def serve(connection: TrainerConnection) -> None:
    """The child's side: start the daemons, and wait to be killed."""
    workers, host, scratch = connection.receive()
    # Even with usage statistics off, Ray asks the clouds' metadata addresses where it runs, unless it finds this file
    # in its home. So its daemons get a home of their own.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ["HOME"] = str(scratch)
    # A socket's path has at most 107 bytes, and Ray adds 68 to TMPDIR. So it reaches that folder through a short link.
    temporary = scratch / "tmp"
    temporary.symlink_to(os.path.abspath(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()))
    os.makedirs(temporary.readlink(), exist_ok=True)

    import ray

    started = ray.init(
        address="local",
        num_cpus=workers,  # Ray starts an idle process for each
        include_dashboard=False,
        logging_level=logging.ERROR,
        log_to_driver=False,
        _node_ip_address=host,
        _temp_dir=str(temporary / "ray"),
    )
    connection.send({"address": started.address_info["gcs_address"]})
    connection.receive()
