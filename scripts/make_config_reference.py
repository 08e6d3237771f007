"""Write docs/configuration.md from the dataclasses in easyr1/config/schema.py."""

import dataclasses
import json
import sys
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "configuration.md"

INTRODUCTION = """\
# Configuration

<!-- Written by scripts/make_config_reference.py from easyr1/config/schema.py. Edit those, and run the first. -->

A run starts from the defaults below, and applies each `config=FILE` and then each override. It lists all mistakes at
once, before a model loads, and warns of keys that have no effect.

```bash
easyr1 train config=examples/config.yaml worker.rollout.n=4 "trainer.logger=[console,wandb]"
```

- A value may refer to another key, as in `${data.rollout_batch_size}`, or to the environment: `${oc.env:NAME,64}`.
- An empty string means the default, and a single value needs no list.
- A relative path starts from the working directory, or else from the folder of the YAML.

Each key below is followed by its default, unless it is unset. A mark in brackets says
[what changing it means on resume](checkpoints.md#changed-settings).

## The keys that most runs set

The sections after this one have all the other keys.
"""
COMMON = {
    "data": "train_files val_files prompt_key answer_key image_key video_key format_prompt max_prompt_length "
    "max_response_length rollout_batch_size min_pixels max_pixels",
    "algorithm": "method adv_estimator disable_kl kl_coef online_filtering",
    "worker.actor": "model.model_path model.freeze_vision_tower model.lora.rank optim.lr global_batch_size",
    "worker.rollout": "n temperature gpu_memory_utilization",
    "worker.reward": "reward_function",
    "trainer": "experiment_name max_steps val_freq save_freq logger n_gpus_per_node",
}
COMMON_KEYS = [f"{section}.{name}" for section, names in COMMON.items() for name in names.split()]
Keys = list[tuple[dataclasses.Field, Any]]


def sections(section: Any, name: str = "") -> Iterator[tuple[str, Keys]]:
    """Each section's dotted name, with the fields and defaults of the keys directly in it."""
    members = [(field, getattr(section, field.name)) for field in dataclasses.fields(section)]
    if keys := [(field, value) for field, value in members if not dataclasses.is_dataclass(value)]:
        yield name, keys
    for field, value in members:
        if dataclasses.is_dataclass(value):
            yield from sections(value, f"{name}.{field.name}".lstrip("."))


def choices_of(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in choices_of(part)]


def entry(name: str, field: dataclasses.Field, default: Any) -> str:
    """One key's item in a Markdown list."""
    shown = default if isinstance(default, str) else json.dumps(default, separators=(",", ":")).replace("1e-0", "1.0e-")
    text = f"- `{name}`" + ("" if default in (None, "", [], {}) else f" (`{shown}`)") + f": {field.metadata['doc']}"
    if len(choices := choices_of(field.type)) > 1:
        text += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    on_resume = field.metadata["on_resume"].value
    return text if on_resume == "harmless" else f"{text} [{on_resume}]"


def render() -> str:
    """The whole page. Each key is described once, and a section that shares keys with an earlier one refers to it."""
    from easyr1.config.schema import Config

    by_section = dict(sections(Config()))
    by_key = {f"{name}.{field.name}": (field, default) for name, keys in by_section.items() for field, default in keys}
    lines = [INTRODUCTION, *(entry(key, *by_key[key]) for key in COMMON_KEYS)]
    first_in: dict[str, str] = {}  # the section in which each item first came
    for name, keys in by_section.items():
        items = {field.name: entry(field.name, field, default) for field, default in keys}
        shared = {key: first_in[item] for key, item in items.items() if item in first_in and len(items) > 1}
        lines.append(f"\n## `{name}`\n")
        for earlier in dict.fromkeys(shared.values()):
            names = [key for key, section in shared.items() if section == earlier]
            has_all = len(names) > 3 and {field.name for field, _ in by_section[earlier]} <= items.keys()
            which = "The same keys as" if has_all else f"{', '.join(f'`{key}`' for key in names)}: as in"
            lines.append(f"{which} `{earlier}`.\n")
        lines += [item for key, item in items.items() if key not in shared and f"{name}.{key}" not in COMMON_KEYS]
        first_in = dict.fromkeys(items.values(), name) | first_in
    return "\n".join(lines).replace("\n\n\n", "\n\n").rstrip() + "\n"


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))  # a checkout needs no install
    PAGE.write_text(render(), encoding="utf-8")
