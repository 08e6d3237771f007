"""The files that go with a model's weights: configs, tokenizer, processor, templates, code and licence.

They are known by an allow-list. A model's folder may hold anything else, credentials too, and exports get published.
"""

import json
import shutil
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import xxhash
from transformers.dynamic_module_utils import get_relative_import_files

from easyr1.checkpoint.card import TEMPLATE_FILE
from easyr1.checkpoint.manifest import file_digest
from easyr1.models.training_record import RECORD, with_base_limits

MODEL_CONFIGS = ("config.json", "generation_config.json")
_SENTENCEPIECE = ("tokenizer*.model", "tokenizer.model.v?", "spiece.model", "sentencepiece*.model", "*.spm")
_VOCABULARY = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
    "tiktoken.model",
    "*.tiktoken",
    *_SENTENCEPIECE,
)
_TOKENIZER = (*_VOCABULARY, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_PROCESSOR = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_LICENCES = ("LICENSE", "LICENSE.*", "LICENSE-*", "NOTICE", "NOTICE.txt")
_COMPANIONS = (*MODEL_CONFIGS, *_TOKENIZER, *_PROCESSOR, *_TEMPLATES, *_LICENCES, RECORD, TEMPLATE_FILE)


def companion_files(folder: Path) -> list[str]:
    """A model folder's files that are neither weights nor someone else's, relative to it."""
    names = _matching(folder, _COMPANIONS)
    configs = [folder / name for name in names if name.endswith("config.json")]
    return sorted({*names, *(name for config in configs for name in _own_code(config))})


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    paths = [path for path in (*folder.glob("*"), *folder.glob("additional_chat_templates/*")) if path.is_file()]
    names = (path.relative_to(folder).as_posix() for path in paths if not path.name.startswith("."))
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


def _own_code(config: Path) -> list[str]:
    """The Python files that a config's `auto_map` names, and those that they import."""
    classes: list[Any] = []

    def collect(section: dict[str, Any]) -> dict[str, Any]:
        listed = section.get("auto_map") or []
        for entry in listed.values() if isinstance(listed, dict) else [listed]:
            classes.extend(entry if isinstance(entry, list) else [entry])  # a tokenizer's are a slow and a fast one
        return section

    with suppress(ValueError):  # the export's own check names a file that is not JSON
        json.loads(config.read_bytes(), object_hook=collect)
    named = {config.parent / f"{name.rpartition('.')[0]}.py" for name in classes if name and "/" not in name}
    modules = [module for module in named if module.is_file()]
    modules += [Path(imported) for module in modules for imported in get_relative_import_files(module)]
    return [module.name for module in modules if module.parent == config.parent]


def copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    shutil.copyfile(source, target)


def copy_for_adapter(base: Path, adapter: Path, target: Path) -> None:
    """Copy the base model's companions to `target`, with the adapter's own tokenizer, processor and template instead.

    Each of those has several possible files, and one left over from the base could take precedence.
    """
    base, adapter = with_base_limits(base), with_base_limits(adapter)
    replaced = [RECORD, TEMPLATE_FILE]
    if _matching(adapter, _VOCABULARY):
        replaced += _matching(base, _TOKENIZER)
    if _matching(adapter, _PROCESSOR):
        replaced += _matching(base, _PROCESSOR)
    settings = adapter / "tokenizer_config.json"
    if _matching(adapter, _TEMPLATES) or (settings.exists() and b'"chat_template"' in settings.read_bytes()):
        replaced += _matching(base, _TEMPLATES)
    target.mkdir(parents=True, exist_ok=True)
    for folder, left_out in ((base, replaced), (adapter, [RECORD, TEMPLATE_FILE, *MODEL_CONFIGS])):
        for name in companion_files(folder):
            if name not in left_out:
                copy_file(folder / name, target / name)


def companions_digest(folder: Path) -> str:
    """A hash of the names and contents of a folder's companions."""
    digests = {name: file_digest(folder / name) for name in companion_files(folder)}
    return xxhash.xxh3_128_hexdigest(json.dumps(digests).encode())
