"""Which of a folder's tables belong to which split, by the words in their paths."""

import re
from collections.abc import Collection
from pathlib import Path

from easyr1.messages import UserError

_SPLIT_OF = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
    **{name: name for name in ("testmini", "testdev", "minival")},
}
_ALSO_IN_TITLES = {"dev", "testing", "eval", "evaluation"}  # as in `code_eval_train.jsonl`
_SHARD_WORDS = {"", "of", "part", "shard", "data", "set"}


def split_of(relative: Path) -> str | None:
    """The split that a file's path names, if any.

    Among several, a folder or file name with no other word wins, then a word with no other meaning, then the first.
    """
    candidates: list[tuple[bool, bool, int, str]] = []  # three ranks, in that order, and the split
    for name in (*relative.parts[:-1], relative.name.removesuffix(".gz").rpartition(".")[0]):
        words = [word for word in re.split(r"[^a-z]+", name.lower()) if word not in _SHARD_WORDS]
        for word in words:
            if word in _SPLIT_OF:
                candidates.append((len(words) > 1, word in _ALSO_IN_TITLES, len(candidates), _SPLIT_OF[word]))
    return min(candidates)[-1] if candidates else None


def default_split(place: str | Path, names: Collection[str], for_validation: bool) -> str:
    """Of a folder's or a Hub dataset's splits, the one that an entry without `@split` means.

    Training never takes a held-out split unasked, and validation never takes the training split.
    """
    for wanted in ("validation", "test") if for_validation else ("train",):
        for name in names:
            if _SPLIT_OF.get(name) == wanted:
                return name
    if for_validation and len(names) == 1 and "train" not in names:
        return next(iter(names))
    use, choices = "validate" if for_validation else "train", " or ".join(f"@{name}" for name in names)
    raise UserError(f"{place} has no split to {use} on. If you mean to {use} on another, add {choices}")


def files_of_split(folder: Path, files: list[Path], split: str, for_validation: bool) -> list[Path]:
    """Those of a folder's files that belong to a split, or to the default one if `split` is empty."""
    splits: dict[str | None, list[Path]] = {}
    for file in files:
        splits.setdefault(split_of(file.relative_to(folder)), []).append(file)
    if (unnamed := splits.pop(None, None)) and not splits and not split:
        return unnamed  # a folder without splits serves for either
    if unnamed:
        splits.setdefault("train", unnamed)
    names = [name for name in dict.fromkeys(_SPLIT_OF.values()) if name in splits]
    split = _SPLIT_OF.get(split, split) or default_split(folder, names, for_validation)
    named = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
    by_own_name = [] if split in _SPLIT_OF else [file for file in files if named.search(str(file.relative_to(folder)))]
    if chosen := splits.get(split) or by_own_name:
        return chosen
    raise UserError(f"{folder} has no split {split!r}. Add one of {', '.join('@' + name for name in names)}")
