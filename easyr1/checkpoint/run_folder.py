"""A run's folder of `global_step_N` checkpoints: locking it, and finding, committing and pruning its checkpoints.

A save is written to a staging folder, given its manifest, flushed and renamed into place. Only then are older ones
pruned, so a kill at any moment leaves a valid checkpoint.
"""

import errno
import json
import os
import re
import shutil
import socket
import threading
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import filelock

from easyr1.checkpoint.manifest import MANIFEST, Damaged, read_manifest, verify_files, write_json, write_manifest
from easyr1.checkpoint.migration import migrate, read_state
from easyr1.checkpoint.pruning import surplus_steps, why_kept
from easyr1.checkpoint.state import Best, TrainerState
from easyr1.checkpoint.tensors import read_metadata
from easyr1.checkpoint.verl_shards import holds_shards, read_shards
from easyr1.files import fsync, set_aside
from easyr1.messages import UserError, listing, log, warn_once

STEP_FOLDER = re.compile(r"global_step_(0|[1-9][0-9]*)")
TRACKER = "checkpoint_tracker.json"
_UNFINISHED_PREFIX = ".unfinished_"  # a save or a removal under way: never a checkpoint


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been verified, with the trainer's state from its manifest."""

    path: Path  # the `global_step_N` folder
    step: int
    state: TrainerState | None  # None if verl or EasyR1 wrote it


def open_checkpoint(path: str | Path) -> Checkpoint:
    """Verify a `global_step_N` folder, which may also be named by its `actor/`."""
    path = Path(path).expanduser().absolute()
    if not path.is_dir():
        raise UserError(f"There is no checkpoint at {path}: no such folder.")
    path = path.parent if path.name == "actor" else path
    name_match = STEP_FOLDER.fullmatch(path.name)
    if not (path / MANIFEST).exists() and holds_shards(path / "actor"):
        if not name_match:
            raise UserError(f"The step of {path} is unknown. Rename the folder to global_step_N.")
        read_shards(path / "actor")
        return Checkpoint(path, int(name_match[1]), None)
    if not name_match and not (path / MANIFEST).exists() and not (path / "actor").exists():
        raise UserError(f"{path} is not a checkpoint. Name a global_step_N folder.")
    manifest = read_manifest(path)
    verify_files(path, manifest)
    return Checkpoint(path, manifest["step"], migrate(path, manifest))


def step_folders(run: Path) -> dict[int, Path]:
    """Every `global_step_N` folder by its step, oldest first, including other trainers' and damaged ones."""
    matches = (STEP_FOLDER.fullmatch(path.name) for path in run.glob("global_step_*") if path.is_dir())
    return dict(sorted((int(match[1]), run / match[0]) for match in matches if match))


def require_shared(marker: Path) -> None:
    """Raise unless this machine sees the run's folder. Each worker calls it at start-up with `RunFolder.marker`."""
    if not marker.exists():
        raise UserError(
            f"The worker on {socket.gethostname()} does not see the run's files in {marker.parent}. "
            "Set trainer.save_checkpoint_path to a folder that every machine shares."
        )


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keep other runs out of a folder. The kernel frees the lock when its process dies."""
    path = folder / ".lock"
    path.touch()  # so that an error below is one of locking, and not of a folder that cannot be written
    # No soft lock as a fallback: one left by a killed run would block the restart.
    lock = filelock.FileLock(path, blocking=False, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"Another run ({path.read_text() or 'another process'}) is writing to {folder}. "
            "Stop it, or set another trainer.experiment_name or trainer.save_checkpoint_path."
        ) from None
    except OSError as error:
        warn_once(f"{folder} cannot be locked ({error.strerror}), so nothing stops a second run from using it.")
    try:
        _record_lock_holder(path)
        yield
    finally:
        lock.release()


def _record_lock_holder(path: Path) -> None:
    try:
        path.write_text(f"process {os.getpid()} on {socket.gethostname()}")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # this run may be about to free some space
            raise


class RunFolder:
    """The folder that holds one run's checkpoints. To write, enter it as a context manager, which locks it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.marker = self.path / f".run_{uuid.uuid4().hex}"  # exists while this run holds the folder
        self._cleanup = ExitStack()
        self._mutex = threading.Lock()  # commits and pruning happen on a background thread
        self._staged: dict[int, Path] = {}
        self._damaged: set[int] = set()
        self._last_saved: int | None = None
        self._verified: dict[int, Checkpoint] = {}  # by `newest_whole_step`, so that `latest` need not read it again

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            try:
                is_new = not self.path.exists()
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock_folder(self.path))
                if is_new:
                    stack.callback(self._remove_if_unused)
                self.discard_unfinished()
                for stale in self.path.glob(".run_*"):
                    stale.unlink()
                self.marker.touch()
            except OSError as error:
                raise UserError(
                    f"Cannot write to {self.path}: {error.strerror}. Set trainer.save_checkpoint_path."
                ) from None
            stack.callback(self.marker.unlink, missing_ok=True)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._mutex:
            self._cleanup.close()

    def _remove_if_unused(self) -> None:
        """A run that was refused leaves no folder behind."""
        with suppress(OSError):
            if [path.name for path in self.path.iterdir()] == [".lock"]:
                (self.path / ".lock").unlink()
                self.path.rmdir()

    def require_writable(self) -> None:
        """Raise unless the folder could be made and written to. Nothing is written."""
        nearest = self._nearest_existing()
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(f"Cannot write to {self.path}, because of {nearest}. Set trainer.save_checkpoint_path.")

    def steps(self) -> list[int]:
        return list(step_folders(self.path))

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._nearest_existing()).free

    def _nearest_existing(self) -> Path:
        """The folder itself, or before it is made, the closest path above it that exists."""
        return next(path for path in (self.path, *self.path.parents) if path.exists())

    def newest_state(self) -> TrainerState:
        """The trainer's state in the newest checkpoint whose manifest can be read. Other files are not verified."""
        for folder in reversed(step_folders(self.path).values()):
            with suppress(Damaged):
                return read_state(folder)
        return TrainerState()

    def newest_whole_step(self) -> int:
        """The step of the newest checkpoint that is not damaged, or -1."""
        for step, folder in reversed(step_folders(self.path).items()):
            with suppress(Damaged):
                self._verified[step] = open_checkpoint(folder)
                return step
        return -1

    def latest(self) -> Checkpoint | None:
        """The newest valid checkpoint, or None if there are none at all.

        `checkpoint_tracker.json` is not consulted: a kill can leave it behind, and its path breaks if the folder moves.
        """
        errors: list[str] = []
        for step, folder in reversed(step_folders(self.path).items()):
            try:
                checkpoint = self._verified.pop(step, None) or open_checkpoint(folder)
            except Damaged as error:
                self._damaged.add(step)
                errors.append(str(error))
                continue
            for message in errors:
                log.warning(f"{message} Using {folder.name} instead.")
            return checkpoint
        if errors:
            heading = f"No checkpoint in {self.path} can be used. Restore one, or move them away to start afresh."
            raise UserError(listing(heading, errors))
        return None

    def stage(self, step: int) -> Path:
        """Make the staging folder for a save, with an empty `actor/`. An earlier, uncommitted save is discarded."""
        self.discard_unfinished()
        # The name is new each time, since a dead run's workers may still be writing to the old one.
        folder = self._staged[step] = self.unfinished_path(step)
        (folder / "actor").mkdir(parents=True)
        return folder

    def discard_unfinished(self) -> None:
        """Remove the staging folders that failed or killed saves have left."""
        with self._mutex:
            self._staged.clear()
            for folder in self.path.glob(f"{_UNFINISHED_PREFIX}*"):
                shutil.rmtree(folder, ignore_errors=True)

    def commit(self, step: int, state: TrainerState) -> Path:
        """Turn the staged folder into `global_step_N`, once every rank has finished writing."""
        with self._mutex:
            staged, final = self._staged.pop(step), self.path / f"global_step_{step}"
            read_metadata(staged / "actor")  # every rank's file has arrived
            write_manifest(staged, step, state.to_json())
            for path in [*staged.rglob("*"), staged]:
                fsync(path)
            if final.exists() or final.is_symlink():
                replaced = set_aside(final)
                log.warning(f"{final} was already there. It is kept as {replaced.name}.")
            staged.rename(final)
            fsync(self.path)
            self._damaged.discard(step)
            self._last_saved = step
            self.write_tracker(step, state.best)
            return final

    def write_tracker(self, step: int, best: Best | None) -> None:
        """Bring `checkpoint_tracker.json` up to date, with EasyR1's keys."""
        tracker = {
            "best_global_step": best.step if best else None,
            "best_val_reward_score": round(best.score, 4) if best else None,
            "last_global_step": step,
            "last_actor_path": str(self.path / f"global_step_{step}" / "actor"),
        }
        with suppress(OSError, ValueError):
            if json.loads((self.path / TRACKER).read_bytes()) == tracker:
                return
        write_json(self.path / TRACKER, tracker)

    def prune(self, limit: int, best: Best | None, besides: Collection[int] = ()) -> None:
        """Remove the checkpoints that `pruning.py` finds surplus. The steps `besides` are kept, and do not count."""
        with self._mutex:
            states = {step: each for step, each in self.prunable().items() if step not in besides}
            automatic = [step for step, state in states.items() if step in state.automatic_steps]
            for step in surplus_steps(states, automatic, limit, best.step if best else None):
                folder = self.path / f"global_step_{step}"
                if reason := why_kept(folder, states[step]):
                    warn_once(f"{folder} is not pruned, since {reason}. Delete it when you no longer need that.")
                else:  # renamed first, so that a kill leaves no half-removed checkpoint
                    shutil.rmtree(folder.rename(self.unfinished_path(step)), ignore_errors=True)

    def prunable(self) -> dict[int, TrainerState]:
        """The states of the checkpoints that pruning may count and remove, by step."""
        states = {}
        for step, folder in step_folders(self.path).items():
            # A step past the last save belongs to an earlier attempt, and must not pass for this run's newest.
            is_later = self._last_saved is not None and step > self._last_saved
            if step not in self._damaged and not folder.is_symlink() and not is_later:
                with suppress(UserError, OSError):  # another trainer's, a later release's, or damaged
                    states[step] = read_state(folder)
        return states

    def unfinished_path(self, step: int) -> Path:
        """A new name for a folder that is not a checkpoint, and that `discard_unfinished` removes."""
        return self.path / f"{_UNFINISHED_PREFIX}{step}_{uuid.uuid4().hex[:8]}"
