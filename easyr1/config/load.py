"""From a YAML file and dotted overrides to a checked `Config`."""

import copy
import dataclasses
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from easyr1.config.checks import contradictions, missing_values, unused_keys
from easyr1.config.fields import fill, leaves
from easyr1.config.hardware import fit_to_machine
from easyr1.config.implied import imply_automatic_packs, imply_keys
from easyr1.config.paths import locate_files
from easyr1.config.schema import Config
from easyr1.messages import UserError, listing, warn_once

_YAML_SLIPS = {
    r" *```": "it is a Markdown fence. Remove it, and the closing one",
    r" *\t": "it is indented with a tab. Indent with spaces only",
    r" *(\w+:)?[^\S \t\r]": "it has a no-break or wide space, as text from a web page may. Type a plain space there",
    r" *\w+(:\S|\uff1a| *=)": "a key needs a plain colon and a space after it",
}


def load_config(arguments: Sequence[str], check_hardware: bool = True) -> Config:
    """From a command line: `config=FILE` and any number of `key=value`."""
    files = [each.removeprefix("config=") for each in arguments if each.startswith("config=")]
    overrides = [each for each in arguments if not each.startswith("config=")]
    return build_config(files[-1] if files else {}, overrides, check_hardware)


def build_config(
    source: str | Path | Mapping[str, Any], overrides: Sequence[str] = (), check_hardware: bool = True
) -> Config:
    """Raises one `UserError` that lists every mistake. Without `check_hardware`, GPUs are taken on trust."""
    if isinstance(source, Mapping):
        values, folder, name = copy.deepcopy(dict(source)), Path.cwd(), "The configuration"
    else:
        values, folder, name = _read_yaml(Path(source).expanduser()), Path(source).expanduser().parent, str(source)
    config, faults = parse_values(values, overrides)
    imply_keys(config, values)

    # A faulty key holds its default now, so whatever else mentions it would only mislead.
    later = [*missing_values(config), *locate_files(config, folder), *contradictions(config)]
    notes = unused_keys(config)
    later += fit_to_machine(config, notes, check_hardware)
    imply_automatic_packs(config, values)
    mistakes = [f"{key}: {message}" for key, message in faults.items()]
    mistakes += [message for message in dict.fromkeys(later) if not any(_names(message, key) for key in faults)]
    if mistakes:
        raise UserError(listing(f"{name} has {len(mistakes)} mistake{'s' * (len(mistakes) > 1)}:", mistakes))
    for note in notes:
        warn_once(note)
    return config


def parse_values(values: dict[str, Any], overrides: Sequence[str] = ()) -> tuple[Config, dict[str, str]]:
    """The config, and a message for each key that is unknown or ill-typed. Nothing else is checked or resolved."""
    config = Config()
    faults = _apply_overrides(values, overrides)
    resolved = _interpolate(values, faults)
    return config, faults | fill(config, resolved)


def _names(message: str, key: str) -> bool:
    return "." in key and key in (word.strip(":,.()") for word in message.replace("=", " ").split())


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"config={path}: {error.strerror}. `easyr1 init DIR` writes a config to start from.") from error
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        values = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise UserError(f"{path} line {line} is not UTF-8. Save the file as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        raise UserError(f"{path}{_yaml_fault(text, error)}") from error
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise UserError(f"{path} is not a valid config: {str(error).splitlines()[0]}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold sections such as data, worker and trainer, but it is a list.")
    return {str(name): value for name, value in values.items()}


def _yaml_fault(text: str, error: yaml.MarkedYAMLError) -> str:
    """The parser may notice a line after the cause, and never names a character that cannot be seen."""
    if not error.problem_mark:
        return f" is not valid YAML: {error.problem}."
    lines, last = text.split("\n"), error.problem_mark.line
    for number in range(max(0, last - 1), min(last + 1, len(lines))):
        for pattern, cause in _YAML_SLIPS.items():
            if re.match(pattern, lines[number]):
                return f" line {number + 1} is not valid YAML: {cause}."
    return f" line {last + 1} is not valid YAML: {error.problem}. Check its indentation, colon and quotes."


def _apply_overrides(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, str]:
    text_keys = {name for name, field, _ in leaves(Config()) if field.type in (str, str | None)}
    faults = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            faults[override] = "expected key=value, such as config=examples/config.yaml or trainer.max_steps=10."
            continue
        try:
            value = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore
        except (yaml.YAMLError, OmegaConfBaseException):
            faults[key] = f"cannot read the value {text!r}. Check its brackets and quotes."
            continue
        if key in text_keys and not isinstance(value, str | None):
            value = text  # experiment_name=007 is not the number 7
        *sections, last = key.split(".")
        target = values
        for section in sections:
            if not isinstance(target.get(section), dict):
                target[section] = {}
            target = target[section]
        target[last] = _merged(target.get(last), value)
    return faults


def _merged(base: Any, top: Any) -> Any:
    if isinstance(base, dict) and isinstance(top, dict):
        return base | {name: _merged(base.get(name), value) for name, value in top.items()}
    return top


def _interpolate(values: dict[str, Any], faults: dict[str, str]) -> dict[str, Any]:
    """Resolve `${...}` key by key, so that one unset variable does not hide other mistakes."""

    def resolve(node: DictConfig, given: dict[str, Any], prefix: str) -> dict[str, Any]:
        resolved: dict[str, Any] = {}
        for name, raw in given.items():
            try:
                value = node[name]
                if isinstance(raw, dict):
                    resolved[name] = resolve(value, raw, f"{prefix}{name}.")
                else:
                    is_node = OmegaConf.is_config(value)
                    resolved[name] = OmegaConf.to_container(value, resolve=True) if is_node else value
            except OmegaConfBaseException as error:
                faults[f"{prefix}{name}"] = f"cannot resolve {raw!r}: {str(error).splitlines()[0]}"
        return resolved

    try:
        return resolve(OmegaConf.create(_merged(dataclasses.asdict(Config()), values)), values, "")
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
