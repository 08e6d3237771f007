"""`easyr1_training.json`, which lies beside an exported model, and the processor limits that it lets us undo.

An export's processor has its run's limits, so that it is served as it was trained. A later run must see the base
model's limits again, or it could never ask for larger images. So the record keeps every value that was replaced.
"""

import atexit
import json
import shutil
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any

from easyr1.files import require_version
from easyr1.messages import UserError

RECORD = "easyr1_training.json"
VERSION = 1

# By file, then by the section in it ("" for the top), then by key. None stands for a key that is absent.
FileValues = dict[str, dict[str, dict[str, Any]]]
_COMBINED, _IMAGES, _VIDEOS = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"


def read_record(folder: Path) -> dict[str, Any]:
    """A model folder's record. Empty if easyr1 did not train it."""
    if not (folder / RECORD).exists():
        return {}
    try:
        record = dict(json.loads((folder / RECORD).read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{folder / RECORD} cannot be read. Export the model again, or delete that file.") from None
    require_version(record.get("version"), VERSION, folder / RECORD)
    return record


def store_limits(folder: Path, for_images: dict[str, Any], for_videos: dict[str, Any]) -> FileValues:
    """Write settings into the processor's files, wherever transformers may read them. Returns what they replaced."""
    combined = json.loads((folder / _COMBINED).read_bytes()) if (folder / _COMBINED).exists() else {}
    sections = {"image_processor": for_images, "video_processor": for_videos}
    values: FileValues = {_COMBINED: {name: own for name, own in sections.items() if name in combined}}
    has_video_settings = (
        "video_processor" in combined or (folder / _VIDEOS).exists()
    )  # else they share the images' file
    values[_IMAGES] = {"": for_images if has_video_settings else for_videos | for_images}
    values[_VIDEOS] = {"": for_videos}
    return _replace_values(folder, folder, values)


def with_base_limits(folder: Path) -> Path:
    """The folder itself, or for an export a view of it in which the processor has the base model's limits."""
    base_limits = read_record(folder).get("base_limits")
    return _view(folder, json.dumps(base_limits)) if base_limits else folder


@lru_cache(maxsize=16)
def _view(folder: Path, base_limits: str) -> Path:
    view = Path(tempfile.mkdtemp(prefix="easyr1-model-"))
    atexit.register(shutil.rmtree, view, ignore_errors=True)
    _replace_values(folder, view, json.loads(base_limits))
    for path in folder.iterdir():
        if not (view / path.name).exists():
            (view / path.name).symlink_to(path)
    return view


def _replace_values(source: Path, target: Path, values: FileValues) -> FileValues:
    replaced: FileValues = {}
    for name in (_COMBINED, _IMAGES, _VIDEOS):
        if not any(values.get(name, {}).values()) or not (source / name).exists():
            continue
        content = json.loads((source / name).read_bytes())
        for section_name, own in values[name].items():
            section = content[section_name] if section_name else content
            replaced.setdefault(name, {})[section_name] = {key: section.pop(key, None) for key in own}
            section |= {key: value for key, value in own.items() if value is not None}
        (target / name).write_text(json.dumps(content, indent=2) + "\n")
    return replaced
