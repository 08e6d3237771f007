"""The disk that the rest of a run needs at its fullest. A run that lacks it is refused before its weights load."""

from typing import NamedTuple

from easyr1.checkpoint.run_folder import RunFolder
from easyr1.config.schema import Config
from easyr1.memory.cards import GB
from easyr1.memory.storage import StorageNeeds
from easyr1.messages import UserError


class DiskNeed(NamedTuple):
    checkpoints: int  # the most that lie in the run folder at once
    more_bytes: float  # than the folder holds now


def disk_need(config: Config, sizes: StorageNeeds, folder: RunFolder, step: int, total_steps: int) -> DiskNeed:
    """The need of a run that goes on after `step`. A new checkpoint is written before an old one is pruned."""
    trainer, present = config.trainer, folder.prunable()
    if step >= total_steps:
        return DiskNeed(len(present), 0)
    between = range(step + 1, total_steps)
    scheduled = {each for each in between if trainer.save_freq > 0 and each % trainer.save_freq == 0}
    validated = {each for each in between if trainer.val_freq > 0 and each % trainer.val_freq == 0}
    validated = validated if config.data.val_files else set()
    asked_for = len(scheduled) + sum(saved not in state.automatic_steps for saved, state in present.items())
    # Before the last save there may also be a best, and a save by the clock. A clock that the config sets keeps all its
    # saves, and their number is not known.
    best = int(bool(validated - scheduled))
    clock = int(trainer.save_every_minutes is not None and len(between) > len(scheduled))
    before_last, at_end = max(asked_for + min(best + clock, len(between)), len(present)), asked_for + best + 1
    if trainer.save_limit > 0:
        most = max(trainer.save_limit, 2 if config.data.val_files else 1)
        before_last, at_end = min(before_last, most), min(at_end, most)
    each = sizes.checkpoint + sizes.export * trainer.export_every_save
    fullest = max((before_last + 1) * each, at_end * each + sizes.export * (not trainer.export_every_save))
    return DiskNeed(before_last + 1, fullest - min(len(present), before_last) * each)


def describe_disk_need(sizes: StorageNeeds, need: DiskNeed) -> str:
    return (
        f"A checkpoint takes {sizes.checkpoint / GB:.3g} GB, and the exported model {sizes.export / GB:.3g} GB. "
        f"With up to {need.checkpoints} checkpoints at once, the run needs {need.more_bytes / GB:.3g} GB more"
    )


def require_disk_space(config: Config, sizes: StorageNeeds, folder: RunFolder, step: int, total_steps: int) -> str:
    """Raise unless the run folder's disk holds the rest of the run. Returns the figures, in a sentence."""
    need, free = disk_need(config, sizes, folder, step, total_steps), folder.free_bytes()
    figures = f"{describe_disk_need(sizes, need)}, and {folder.path} has {free / GB:.3g} GB free."
    if need.more_bytes > free:
        fewer = "trainer.save_limit=1" if config.trainer.save_limit != 1 and need.checkpoints > 3 else None
        smaller = None if config.trainer.save_model_only else "trainer.save_model_only=true"
        fixes = " or ".join(filter(None, [fewer, smaller, "another trainer.save_checkpoint_path"]))
        raise UserError(f"{figures} Free some room, or set {fixes}.")
    return figures
