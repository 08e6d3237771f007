"""A worker's device and process group, and the checks on its machine."""

import os
import resource
import shutil
import socket
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

from easyr1.config.schema import Config
from easyr1.files import cache_folder
from easyr1.host_memory import keep_freed_memory
from easyr1.messages import UserError, warn_once
from easyr1.models.compiling import keep_kernels_in

LOOPBACK = "127.0.0.1"
_MIN_SHARED_MEMORY = _MIN_LOCKED_MEMORY = 2**30
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version


class Rendezvous(NamedTuple):
    """The address at which the ranks of a process group find each other."""

    host: str
    port: int


def open_rendezvous(host: str) -> tuple[Rendezvous, dist.Store]:
    """Start the TCP store, on rank 0. It listens on `host` alone, on a port that no one else can take meanwhile."""
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return Rendezvous(host, port), store


def init_process_group(config: Config, rank: int, size: int, rendezvous: Rendezvous, address: str = LOOPBACK) -> None:
    """Join the default process group from this node's `address`, and set the variables that torchrun would."""
    # Each worker sees one GPU, so its local rank is 0.
    names = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": 0, "MASTER_PORT": rendezvous.port}
    os.environ.update({name: str(value) for name, value in names.items()}, MASTER_ADDR=rendezvous.host)
    os.environ.setdefault("NCCL_DEBUG", "WARN")  # or it fails without a reason
    # gloo would go by the host's name, which Debian and Ubuntu map to loopback.
    if interface := interface_of(address if config.trainer.nnodes > 1 else LOOPBACK):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    timeout = timedelta(seconds=config.trainer.collective_timeout)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if config.trainer.device == "cuda" else "gloo",
        store=dist.TCPStore(rendezvous.host, rendezvous.port, timeout=max(timeout, timedelta(minutes=10))),
        rank=rank,
        world_size=size,
        timeout=timeout,
    )


def interface_of(address: str) -> str | None:
    """The name of the network interface that has this IP address."""
    wanted = LOOPBACK if address.startswith("127.") else address
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(each.address == wanted for each in addresses)), None)


def claim_device(config: Config) -> torch.device:
    """Set this process up for its device: the one GPU that it sees, or the CPU."""
    keep_kernels_in(cache_folder())
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length, and ours rarely repeat
    if config.trainer.device == "cpu":
        keep_freed_memory()
        return torch.device("cpu")
    require_driver()
    torch.cuda.set_device(0)
    return torch.device("cuda", 0)


def require_driver() -> None:
    """Raise unless torch can use this machine's GPUs. Call it before anything else touches them."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        # One live tensor would otherwise pin a whole freed segment, which the engine needs when it wakes.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if problem := driver_problem():
        raise UserError(problem)


def driver_problem() -> str | None:
    if torch.cuda.is_available():
        return None
    cannot = f"torch cannot use the GPU on {socket.gethostname()}."
    if not torch.version.cuda:
        return f"{cannot} It was built for the CPU only. Install a torch for CUDA."
    driver = _OLDEST_DRIVERS.get(torch.version.cuda.partition(".")[0])
    needs = f", which needs driver {driver} or later" if driver else ""
    return (
        f"{cannot} It was built for CUDA {torch.version.cuda}{needs}: see `nvidia-smi`. Update the driver, or install "
        "a torch that matches it. Docker also needs --gpus all."
    )


def check_machine(config: Config) -> None:
    """Refuse what several GPUs cannot run on, and warn of what makes them slow."""
    if problem := shared_memory_problem(config):
        if config.trainer.device == "cuda":
            raise UserError(problem)
        warn_once(problem)
    if problem := infiniband_problem(config):
        warn_once(problem)


def shared_memory_problem(config: Config) -> str | None:
    """NCCL, the engines and Ray all pass data through /dev/shm, and Docker gives it 64 MB."""
    if config.world_size == 1 or not os.path.isdir("/dev/shm"):
        return None
    if (size := shutil.disk_usage("/dev/shm").total) >= _MIN_SHARED_MEMORY:
        return None
    return (
        f"/dev/shm on {socket.gethostname()} holds {size / 2**20:.0f} MB, too little for several workers. "
        "Start the container with --ipc=host or --shm-size=16g."
    )


def infiniband_problem(config: Config, root: Path = Path("/")) -> str | None:
    """Why NCCL cannot use the InfiniBand that this machine has. It would go on over TCP without a word."""
    if config.trainer.nnodes == 1 or config.trainer.device == "cpu" or not any(root.glob("sys/class/infiniband/*")):
        return None
    slow = f"{socket.gethostname()} has InfiniBand that NCCL cannot use, so the nodes talk over TCP."
    if not any(root.glob("dev/infiniband/uverbs*")):
        return f"{slow} Start the container with --device=/dev/infiniband."
    if 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] < _MIN_LOCKED_MEMORY:
        return f"{slow} Run `ulimit -l unlimited`, or start the container with --ulimit memlock=-1."
    return None


def require_media(paths: Sequence[str]) -> None:
    """Raise unless this node has these files, which the driver's has."""
    for path in paths:
        if not os.path.exists(path):
            raise UserError(
                f"The worker on {socket.gethostname()} does not see {path}. Every node needs the media under the same "
                "paths. For a table from the Hub or with embedded media, put HF_HOME and EASYR1_CACHE on a shared disk."
            )
