"""Write docs/configuration.md from the dataclasses in easyr1/config/schema.py."""

import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "configuration.md"

INTRODUCTION = """\
# Configuration

<!-- Written by scripts/make_config_reference.py from easyr1/config/schema.py. Edit those, and run the first. -->

A run takes the defaults below, then each `config=FILE` in order, then overrides. Every mistake is listed at once,
before a model loads. The last column says [what a change means on resume](checkpoints.md#changed-settings).

```bash
easyr1 train config=examples/config.yaml worker.rollout.n=4 "trainer.logger=[console,wandb]"
easyr1 check config=examples/config.yaml --all_keys   # show every key as it was resolved
```

```yaml
data:
  rollout_batch_size: ${oc.env:PROMPTS,64}        # an environment variable, with a default
worker:
  actor:
    global_batch_size: ${data.rollout_batch_size} # another key
```

- An empty string means the default. `null` unsets a key that may be unset.
- A relative path starts from the working directory, or else from the folder of the YAML that sets it. Outputs start
  from the first.
- A key that takes text keeps it as typed, so `experiment_name: 1.10` is not `1.1`.
- A single value needs no list. `bfloat16` and `torch.bfloat16` also spell `bf16`, and likewise for the other types.
- A key that the rest of the config leaves without effect is named in a warning.
"""
Keys = list[tuple[dataclasses.Field, Any]]


def sections(section: Any, name: str = "") -> Iterator[tuple[str, Keys]]:
    """Each section's dotted name, with the fields and defaults of the keys directly in it."""
    members = [(field, getattr(section, field.name)) for field in dataclasses.fields(section)]
    if keys := [(field, value) for field, value in members if not dataclasses.is_dataclass(value)]:
        yield name, keys
    for field, value in members:
        if dataclasses.is_dataclass(value):
            yield from sections(value, f"{name}.{field.name}".lstrip("."))


def row(section: str, field: dataclasses.Field, default: Any) -> str:
    """One key's row of the Markdown table."""

    from easyr1.config.declarations import BOUNDS
    from easyr1.config.validation import describe

    bounds = [f"{words} {field.metadata[name]:g}" for name, words in BOUNDS.items() if name in field.metadata]
    shown = default if isinstance(default, str) and default else json.dumps(default).replace("1e-0", "1.0e-")
    cells = (f"`{field.name}`", f"`{shown}`", ", ".join([describe(field.type), *bounds]), field.metadata["doc"])
    cells += (field.metadata["on_resume"].value,)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def render() -> str:
    """The whole page. A section that repeats an earlier one refers to it."""
    from easyr1.config.schema import Config

    lines, first_with = [INTRODUCTION], dict[str, str]()
    for name, keys in sections(Config()):
        table = "\n".join(row(name, *key) for key in keys)
        lines.append(f"## `{name}`\n")
        first = first_with.setdefault(table, name)
        if first == name:
            lines.append(f"| Key | Default | Takes | Meaning | On resume |\n|---|---|---|---|---|\n{table}\n")
        else:
            lines.append(f"The same keys and defaults as `{first}`.\n")
    return "\n".join(lines)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))  # a checkout needs no install
    PAGE.write_text(render(), encoding="utf-8")
