"""Which checkpoints a run keeps. The run folder, its remote copy and the check of the disk all follow these rules.

A checkpoint is automatic if no key asked for it: it was saved by the default clock, or as the best so far. It stays
only while it is the newest or the best.
"""

from collections.abc import Collection
from pathlib import Path

from easyr1.checkpoint.card import CARD, SECOND_CARD
from easyr1.checkpoint.companions import companion_files
from easyr1.checkpoint.export_folder import FILE_LIST
from easyr1.checkpoint.manifest import MANIFEST, read_manifest
from easyr1.checkpoint.model_files import is_weight_file
from easyr1.checkpoint.state import TrainerState


def surplus_steps(steps: Collection[int], automatic: Collection[int], limit: int, best: int | None) -> list[int]:
    """The steps to remove, so that `limit` are left. The newest and the best stay, and 0 or less is no limit."""
    always_kept = {max(steps), best}.intersection(steps) if steps else set()
    others = sorted((step for step in steps if step not in always_kept), reverse=True)
    asked_for = [step for step in others if step not in automatic]
    kept = asked_for[: max(limit - len(always_kept), 0)] if limit > 0 else asked_for
    return [step for step in others if step not in kept]


def why_kept(folder: Path, state: TrainerState) -> str | None:
    """Why a checkpoint must not be removed although it is surplus, as a clause for a message, or None if it may be."""
    export = folder / "actor" / "huggingface"
    exported = [path.name for path in export.glob("*") if is_weight_file(path.name)]
    exports_all = state.settings.values.get("trainer.export_every_save")
    if exported and (state.is_last or not exports_all):
        return "it holds an exported model"
    beside_weights = [*companion_files(export), *exported, CARD, SECOND_CARD, FILE_LIST]
    own = {folder / name for name in (MANIFEST, *read_manifest(folder)["files"])} | {
        export / name for name in beside_weights
    }
    for path in sorted(folder.rglob("*")):
        if not path.is_dir() and path not in own and ".unfinished_" not in str(path.relative_to(folder)):
            return f"it holds {path.relative_to(folder)}, which the run did not write"
    return None
