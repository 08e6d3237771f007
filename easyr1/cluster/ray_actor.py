"""The class that Ray starts for a rank. This module is light, so that the heavy imports happen under our control."""

from typing import Any

from easyr1.host_memory import importing_torch
from easyr1.messages import quiet_libraries


class RankActor:
    def __init__(self) -> None:
        quiet_libraries()  # on a cluster that was already running, the driver's environment does not reach here
        with importing_torch():
            from easyr1.cluster.ray_host import RankHost
        self.host = RankHost()

    def call(self, method: str, *arguments: Any) -> Any:
        return self.host.reply_to(method, arguments)
