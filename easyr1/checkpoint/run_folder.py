"""A run's `global_step_N` folders: written aside, sealed, renamed into place, and only then pruned."""

import itertools
import json
import os
import re
import shutil
import socket
import threading
import uuid
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from easyr1.checkpoint.durable import sync, sync_tree, write_json
from easyr1.checkpoint.lock import exclusive
from easyr1.checkpoint.manifest import MANIFEST, Damaged, read_manifest, seal, verify
from easyr1.checkpoint.shards import holds_shards, read_shards
from easyr1.checkpoint.tensors import read_metadata
from easyr1.messages import UserError, listing, log

STEP_FOLDER = re.compile(r"global_step_(0|[1-9][0-9]*)")
TRACKER = "checkpoint_tracker.json"
_SCRATCH = ".unfinished_"  # a save or a removal under way: never a checkpoint


@dataclass(frozen=True)
class Best:
    step: int
    score: float


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # the `global_step_N` folder
    step: int
    state: dict[str, Any] | None  # None if verl or EasyR1 wrote it


def open_checkpoint(path: str | Path) -> Checkpoint:
    """Verify a `global_step_N` folder, which may also be named by its `actor/`."""
    path = Path(path).expanduser().absolute()
    if not path.is_dir():
        raise UserError(f"There is no checkpoint at {path}: no such folder.")
    path = path.parent if path.name == "actor" else path
    named = STEP_FOLDER.fullmatch(path.name)
    if not (path / MANIFEST).exists() and holds_shards(path / "actor"):
        if not named:
            raise UserError(f"The step of {path} is unknown. Rename the folder to global_step_N.")
        read_shards(path / "actor")
        return Checkpoint(path, int(named[1]), None)
    if not named and not (path / MANIFEST).exists() and not (path / "actor").exists():
        raise UserError(f"{path} is not a checkpoint. Name a global_step_N folder.")
    manifest = read_manifest(path)
    verify(path, manifest)
    return Checkpoint(path, manifest["step"], manifest["state"])


def step_folders(run: Path) -> dict[int, Path]:
    """Whoever wrote them and whatever their health, oldest first."""
    matches = (STEP_FOLDER.fullmatch(path.name) for path in run.glob("global_step_*") if path.is_dir())
    return dict(sorted((int(match[1]), run / match[0]) for match in matches if match))


def require_shared(marker: Path) -> None:
    """Each worker calls this at start-up with `RunFolder.marker`."""
    if not marker.exists():
        raise UserError(
            f"The worker on {socket.gethostname()} does not see the run's files in {marker.parent}. "
            "Set trainer.save_checkpoint_path to a folder that every machine shares."
        )


class RunFolder:
    """Reading needs no lock. To write, enter it as a context manager."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.marker = self.path / f".run_{uuid.uuid4().hex}"  # exists while this run holds the folder
        self._exit = ExitStack()
        self._changing = threading.Lock()
        self._staged: dict[int, Path] = {}
        self._damaged: set[int] = set()
        self._last_saved: int | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(exclusive(self.path))
                self.discard_unfinished()
                for stale in self.path.glob(".run_*"):
                    stale.unlink()
                self.marker.touch()
            except OSError as error:
                raise UserError(
                    f"Cannot write to {self.path}: {error.strerror}. Set trainer.save_checkpoint_path."
                ) from None
            stack.callback(self.marker.unlink, missing_ok=True)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changing:
            self._exit.close()

    def require_writable(self) -> None:
        """Without writing anything."""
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

    def newest_state(self) -> dict[str, Any]:
        """Of the newest checkpoint whose manifest can be read. Its other files are not verified."""
        for folder in reversed(step_folders(self.path).values()):
            with suppress(Damaged):
                return read_manifest(folder)["state"]
        return {}

    def latest(self) -> Checkpoint | None:
        """The newest sound checkpoint. The tracker is not asked: it lags a rename, and its path is absolute."""
        faults: list[str] = []
        for step, folder in reversed(step_folders(self.path).items()):
            try:
                checkpoint = open_checkpoint(folder)
            except Damaged as fault:
                self._damaged.add(step)
                faults.append(str(fault))
                continue
            for message in faults:
                log.warning(f"{message} Using {folder.name} instead.")
            return checkpoint
        if faults:
            heading = f"No checkpoint in {self.path} can be used. Restore one, or move them away to start afresh."
            raise UserError(listing(heading, faults))
        return None

    def stage(self, step: int) -> Path:
        """An empty folder, but for `actor/`, to save into. One save at a time: an uncommitted one is discarded."""
        self.discard_unfinished()
        # The name is new each time, since a dead run's workers may still be writing to the old one.
        folder = self._staged[step] = self._scratch(step)
        (folder / "actor").mkdir(parents=True)
        return folder

    def discard_unfinished(self) -> None:
        """Give back the room that failed saves take."""
        with self._changing:
            self._staged.clear()
            for folder in self.path.glob(f"{_SCRATCH}*"):
                shutil.rmtree(folder, ignore_errors=True)

    def commit(self, step: int, state: dict[str, Any], best: Best | None) -> Path:
        """Turn the staged folder into `global_step_N`, once every rank has finished writing."""
        with self._changing:
            staged, final = self._staged.pop(step), self.path / f"global_step_{step}"
            read_metadata(staged / "actor")  # every rank's file has arrived
            seal(staged, step, state)
            sync_tree(staged)
            if final.exists() or final.is_symlink():
                names = (final.with_name(f"{final.name}.replaced_{number}") for number in itertools.count(1))
                aside = final.rename(next(name for name in names if not name.exists()))
                log.warning(f"{final} was already there. It is kept as {aside.name}.")
            staged.rename(final)
            sync(self.path)
            self._damaged.discard(step)
            self._last_saved = step
            self.write_tracker(step, best)
            return final

    def write_tracker(self, step: int, best: Best | None) -> None:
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
        """Keep `limit` checkpoints, the newest and the best among them whatever the limit. 0 or less keeps all.

        The steps `besides` are kept too, and do not count.
        """
        with self._changing:
            folders = {step: path for step, path in step_folders(self.path).items() if self._prunable(step, path)}
            if limit <= 0 or not folders:
                return
            spared = {max(folders)} | ({best.step} & folders.keys() if best else set())
            others = sorted(folders.keys() - spared - {*besides}, reverse=True)
            for step in others[max(limit - len(spared), 0) :]:
                # Renamed first, so that a kill leaves no half-removed checkpoint.
                shutil.rmtree(folders[step].rename(self._scratch(step)), ignore_errors=True)

    def _prunable(self, step: int, folder: Path) -> bool:
        # A step past the last save belongs to an earlier attempt, and must not pass for this run's newest.
        if step in self._damaged or folder.is_symlink() or (self._last_saved is not None and step > self._last_saved):
            return False
        try:
            read_manifest(folder)
        except (UserError, OSError):  # another trainer's, a later release's, or damaged
            return False
        return True

    def _scratch(self, step: int) -> Path:
        return self.path / f"{_SCRATCH}{step}_{uuid.uuid4().hex[:8]}"
