"""Workers whose engines have devices of their own."""

import shutil
from collections.abc import Callable
from contextlib import suppress

from easyr1.cluster.executor import Executor, WorkerLost
from easyr1.cluster.machine import Meeting
from easyr1.cluster.weight_link import weights_folder
from easyr1.cluster.workers import Workers
from easyr1.config.schema import Config
from easyr1.learner.weights import Manifest
from easyr1.messages import UserError


class SeparateWorkers(Workers):
    """One thread may generate while another trains."""

    def __init__(self, config: Config, learners: Executor, start_engines: Callable[[], Executor]) -> None:
        super().__init__(config, learners, start_engines())
        self._start_engines = start_engines
        self._link: tuple[Meeting, Manifest] | None = None

    def sync(self) -> None:
        """The engines keep their weights until `publish` gives them newer ones."""

    def publish(self) -> None:
        """Both sides must be idle."""
        learners, engines, timeout = self.executor, self.engines.executor, self.config.synchronizer.sync_timeout
        engines.all("receiver.is_alive", timeout=timeout)  # the learners would wait long for one that is gone
        meeting, manifest = self._link = self._link or learners.first("sender.open")
        if self.config.synchronizer.sync_method == "checkpoint":
            if not (fault := learners.all("sender.write")[0]):
                engines.all("receiver.read", manifest, self.version, timeout=timeout)
        else:
            sending = learners.start_all("sender.broadcast", meeting)
            try:
                engines.all("receiver.receive", meeting, manifest, self.version, timeout=timeout)
            except Exception:
                engines.close()  # which frees the learners
                learners.results(sending, self.config.trainer.collective_timeout)
                raise
            fault = learners.results(sending, self.config.trainer.collective_timeout)[0]
        if fault:
            raise UserError(f"The weights did not reach the engines: {fault}")
        self.engines.version = self.version

    def engines_were_lost(self, error: BaseException) -> bool:
        return isinstance(error, WorkerLost) and self.engines.executor.broken and not self.executor.broken

    def restart_engines(self) -> None:
        """All of them, since they are one process group. They need `publish` next."""
        self.engines.executor.close()
        self.engines.executor, self._link = self._start_engines(), None
        self.engines.executor.wait_ready()

    def close(self) -> None:
        with suppress(WorkerLost):
            self.engines.executor.close()
        shutil.rmtree(weights_folder(self.config), ignore_errors=True)
