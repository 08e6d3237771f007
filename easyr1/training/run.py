"""Setting a run up, and seeing it to its end however that comes."""

import dataclasses
from pathlib import Path

from easyr1.checkpoint.description import model_fingerprint
from easyr1.checkpoint.run_folder import RunFolder
from easyr1.cluster.executor import WorkerLost
from easyr1.cluster.phases import OutOfMemory
from easyr1.cluster.starting import Cluster
from easyr1.cluster.worker import WorkerSpec
from easyr1.config.schema import LOSSES, Config
from easyr1.data.dataset import load_datasets
from easyr1.messages import UserError, log, warn_once
from easyr1.models.registry import load_format, read_chat_template, why_no_sharing
from easyr1.models.source import local_folder
from easyr1.plugins import Plugin
from easyr1.tracking.tracker import Tracker
from easyr1.training.assembly import Assembly
from easyr1.training.interrupts import Interrupted
from easyr1.training.loop import Loop
from easyr1.training.memory_plan import MemoryPlan
from easyr1.training.progress import Progress
from easyr1.training.resuming import announce, choose_start
from easyr1.training.saving import Saver


def count_steps(config: Config, rows: int) -> int:
    data = config.data
    if rows < data.rollout_batch_size:
        raise UserError(
            f"data.rollout_batch_size is {data.rollout_batch_size}, but only {rows} training rows are usable. Lower "
            "it, and worker.actor.global_batch_size with it."
        )
    whole_rounds = rows - rows % (data.mini_rollout_batch_size or 1)
    return config.trainer.max_steps or config.trainer.total_epochs * max(1, whole_rounds // data.rollout_batch_size)


def note_plain_path(config: Config, model_config: object) -> None:
    if config.worker.actor.padding_free and (reason := why_no_sharing(model_config)):
        if config.worker.actor.ulysses_size > 1:
            raise UserError(f"worker.actor.ulysses_size: this model cannot be packed, since {reason}. Set it to 1.")
        warn_once(f"This model takes the plain path, with one copy of the prompt per response, since {reason}.")


class Run:
    """Whatever can be found wrong without the weights is found before they load."""

    def __init__(self, config: Config, folder: RunFolder, assembly: Assembly) -> None:
        self.config, self.folder, self.assembly, self.interrupts = config, folder, assembly, assembly.interrupts
        actor = config.worker.actor
        self.format = load_format(config)
        note_plain_path(config, self.format.model_config)
        self.datasets = load_datasets(config, self.format)
        self.total_steps = 0 if config.trainer.val_only else count_steps(config, len(self.datasets.train))
        loss = None if actor.loss_type in LOSSES else Plugin.read(actor.loss_type, "worker.actor.loss_type")
        self.spec = WorkerSpec(config, read_chat_template(config), loss, folder.marker)
        assembly.prepare(self.format)
        workers = f"{config.world_size} {config.trainer.device} worker{'s' * (config.world_size > 1)}"
        log.info(f"Loading {actor.model.model_path} on {workers}, to generate with {config.worker.rollout.name}.")
        self.fingerprints = {"model": model_fingerprint(local_folder(actor.model.model_path))}
        if not config.trainer.val_only:
            self.fingerprints["data"] = self.datasets.train.fingerprint
        self.memory_plan = MemoryPlan(config, self.format, self.datasets.train)
        self.saver: Saver | None = None

    @property
    def last_checkpoint(self) -> Path | None:
        return self.saver.last_path if self.saver else None

    def to_the_end(self) -> Path:
        """Returns the trained model's folder, or the run's with `val_only`."""
        config, restarts = self.config, 0
        with Cluster(self.spec) as cluster:
            while True:
                try:
                    return self._attempt(config, cluster)
                except OutOfMemory as error:
                    self.interrupts.check()
                    if not self.memory_plan.shrink(error):
                        raise
                    log.warning(f"{str(error).split('. ')[0]}. Restarting the workers with a smaller memory plan.")
                except WorkerLost as error:
                    self.interrupts.check()
                    if (restarts := restarts + 1) > config.trainer.max_restarts:
                        raise
                    log.warning(f"{error}\nRestarting the workers ({restarts} of {config.trainer.max_restarts}).")
                if self.folder.steps():
                    latest = dataclasses.replace(config.trainer, load_checkpoint_path=None, find_last_checkpoint=True)
                    config = dataclasses.replace(config, trainer=latest)

    def _attempt(self, config: Config, cluster: Cluster) -> Path:
        trainer = config.trainer
        start = choose_start(config, self.folder, self.fingerprints)
        resumed_step = start.checkpoint.step if start and start.in_place else None
        workers = cluster.fresh_workers()
        if not trainer.val_only:
            log.info(workers.fast_paths())
        self.memory_plan.settle(workers, start.state.get("memory_plan") if start else None)
        if start:
            foreign = start.checkpoint.state is None
            announce(start, workers.restore(start.checkpoint.path, foreign), trainer.val_only)
        logs = start.state.get("tracker") if start else None
        with Tracker(config, self.folder.path, self.total_steps, resumed_step, logs) as tracker:
            self.saver = saver = Saver(config, self.folder, workers)
            parts = self.assembly.parts(workers, tracker, self.datasets.train, self.total_steps)
            facts = {"fingerprints": self.fingerprints, "memory_plan": self.memory_plan.state_dict()}
            progress = Progress(saver, parts.stateful, tracker, facts)
            if start:
                progress.resume(start)
            loop = Loop(config, self.total_steps, *parts[:4], self.datasets.validation, progress)
            if trainer.val_only:
                with parts.source.running(progress.step):
                    loop.validate(progress.step)
                return self.folder.path
            self._train(loop, progress)
        cluster.end_workers()
        return saver.export()  # with their memory free

    def _train(self, loop: Loop, progress: Progress) -> None:
        if progress.step >= self.total_steps:
            log.info(f"All {self.total_steps} steps are done. Raise trainer.max_steps to train on.")
        progress.saver.warn_if_short_of_room(self.total_steps - progress.step)
        self.interrupts.deferred = True
        try:
            loop.run()
            progress.saver.wait()
        except Exception as error:
            try:
                # After a fault the newest weights are in doubt, so no older checkpoint makes way for them.
                progress.rescue(prune=isinstance(error, Interrupted))
            except Exception as failure:
                if str(failure) != str(error):
                    log.warning(f"The last finished step could not be saved. {failure}")
            raise
        finally:
            self.interrupts.deferred = False
