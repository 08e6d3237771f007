"""Choosing the checkpoint to go on from, and noticing when it belongs to another run."""

import itertools
from dataclasses import dataclass
from typing import Any

from easyr1.checkpoint.run_folder import Checkpoint, RunFolder, open_checkpoint, step_folders
from easyr1.config.schema import Config
from easyr1.messages import UserError, log


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint
    state: dict[str, Any]  # the parts of its state that still apply
    in_place: bool  # it lies in this run's folder, so the logs there continue


def choose_start(config: Config, folder: RunFolder, fingerprints: dict[str, str]) -> Start | None:
    """None means from the beginning."""
    trainer = config.trainer
    if trainer.load_checkpoint_path:
        checkpoint: Checkpoint | None = open_checkpoint(trainer.load_checkpoint_path)
    else:
        checkpoint = folder.latest() if trainer.find_last_checkpoint else None
    in_place = checkpoint is not None and checkpoint.path.parent.samefile(folder.path)
    if not in_place and folder.steps() and not trainer.val_only:
        raise UserError(
            f"{folder.path} already holds a run, up to step {folder.steps()[-1]}. To continue that one, set "
            "trainer.find_last_checkpoint=true and trainer.load_checkpoint_path=null. For a new run, change "
            "trainer.experiment_name or trainer.save_checkpoint_path."
        )
    if checkpoint is None:
        return None
    state = dict(checkpoint.state or {})
    if state:
        _notice_changes(config, checkpoint, state, fingerprints)
    if not in_place:  # the best checkpoint and the loggers' runs are the other folder's
        state = {name: value for name, value in state.items() if name not in ("best", "tracker")}
    elif trainer.load_checkpoint_path and not trainer.val_only:
        _set_later_steps_aside(folder, checkpoint.step)
    return Start(checkpoint, state, in_place)


def _notice_changes(
    config: Config, checkpoint: Checkpoint, state: dict[str, Any], fingerprints: dict[str, str]
) -> None:
    changed = [name for name, value in fingerprints.items() if state["fingerprints"].get(name) != value]
    keys = {"model": "worker.actor.model.model_path", "data": "data.train_files"}
    if "model" in changed and config.worker.actor.model.lora.rank:
        raise UserError(f"The adapter in {checkpoint.path} was trained on another model than {keys['model']} names.")
    if changed and not config.trainer.load_checkpoint_path:
        what = " and ".join(f"{each} ({keys[each]})" for each in changed)
        raise UserError(
            f"{checkpoint.path} was trained with different {what}. "
            "For a new run, change trainer.experiment_name or trainer.save_checkpoint_path. To go on from its weights "
            f"all the same, set trainer.load_checkpoint_path={checkpoint.path}."
        )
    if "model" in changed:
        log.warning(f"{keys['model']} is not the checkpoint's base model. It now serves as the KL reference.")
    if "data" in changed:
        log.warning("The training data have changed since the checkpoint, so they start from their beginning.")
        del state["sampler"]


def _set_later_steps_aside(folder: RunFolder, step: int) -> None:
    """Left in place, one of them would pass for this run's newest after a crash."""
    for later, path in step_folders(folder.path).items():
        if later > step:
            names = (path.with_name(f"{path.name}.replaced_{number}") for number in itertools.count(1))
            aside = path.rename(next(name for name in names if not name.exists()))
            log.warning(f"Going back to step {step}, so {path.name} is kept as {aside.name}.")


def announce(start: Start, found: dict[str, bool], val_only: bool) -> None:
    where = f"step {start.checkpoint.step} ({start.checkpoint.path})"
    if val_only:
        log.info(f"Evaluating {where}.")
        return
    parts = {
        "weights": True,
        "schedule": True,
        **found,
        "data position": "sampler" in start.state,
        "KL and estimator state": "algorithm" in start.state,
        **({"replay buffer": True} if "replay" in start.state else {}),
    }
    restored, fresh = (", ".join(name for name, there in parts.items() if there == wanted) for wanted in (True, False))
    log.info(f"Resuming from {where}. Restored: {restored}." + (f" Restarting: {fresh}." if fresh else ""))
