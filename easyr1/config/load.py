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

from easyr1.config.checks import contradictions, missing_values
from easyr1.config.credentials import scrubbed
from easyr1.config.fields import fill, leaves
from easyr1.config.hardware import fit_to_machine
from easyr1.config.implied import imply_automatic_packs, imply_keys, is_given
from easyr1.config.notes import doubtful_settings, unused_keys
from easyr1.config.other_names import RENAMED, rename_old_keys
from easyr1.config.paths import locate_files
from easyr1.config.schema import Config, TrainerConfig
from easyr1.messages import UserError, listing, warn_once

_YAML_SLIPS = {
    r" *```": "it is a Markdown fence. Remove it, and the closing one",
    r" *\t": "it is indented with a tab. Indent with spaces only",
    r" *(\w+:)?[^\S \t\r]": "it has a no-break or wide space, as text from a web page may. Type a plain space there",
    r" *\w+(:\S|\uff1a| *=)": "a key needs a plain colon and a space after it",
}


_TEXT_TYPES = (str, str | None, list[str], list[str] | dict[str, str])
_TEXT_KEYS = {name for name, field, _ in leaves(Config()) if field.type in _TEXT_TYPES}
_TEXT_KEYS |= {old for old, new in RENAMED.items() if new in _TEXT_KEYS}
_FOLDER_KEYS = ("project_name", "experiment_name", "save_checkpoint_path")

Source = str | Path | Mapping[str, Any]


def load_config(arguments: Sequence[str], check_hardware: bool = True) -> Config:
    """From a command line: any number of `config=FILE`, merged in order, and of `key=value`."""
    files = [each.removeprefix("config=") for each in arguments if each.startswith("config=")]
    overrides = [each for each in arguments if not each.startswith("config=")]
    return build_config(files or {}, overrides, check_hardware)


def build_config(source: Source | list[str], overrides: Sequence[str] = (), check_hardware: bool = True) -> Config:
    """Raises one `UserError` that lists every mistake. Without `check_hardware`, GPUs are taken on trust."""
    sources: Sequence[Source] = source if isinstance(source, list) else [source]
    name = "The configuration" if isinstance(source, Mapping) else " with ".join(map(str, sources))
    values: dict[str, Any] = {}
    faults: dict[str, str] = {}
    layers: list[tuple[dict[str, Any], Path]] = []  # each source's values, and where its relative paths may start
    for each in sources:
        if isinstance(each, Mapping):
            layers.append((copy.deepcopy(dict(each)), Path.cwd()))
        else:
            layers.append((_read_yaml(Path(each).expanduser()), Path(each).expanduser().parent))
        faults |= rename_old_keys(layers[-1][0])
        values = _merged(values, copy.deepcopy(layers[-1][0]))

    def folder_of(key: str) -> Path:
        setters = [folder for given, folder in layers if is_given(given, *key.split("."))]
        return setters[-1] if setters else layers[-1][1]

    config, more_faults = parse_values(values, overrides)
    faults |= more_faults
    imply_keys(config, values)

    # A faulty key holds its default now, so whatever else mentions it would only mislead.
    later = [*missing_values(config), *locate_files(config, folder_of), *contradictions(config)]
    notes = [*unused_keys(config), *doubtful_settings(config)]
    later += fit_to_machine(config, notes, check_hardware)
    imply_automatic_packs(config, values)
    mistakes = [f"{key}: {scrubbed(message, by_name='kwargs' in key)}" for key, message in faults.items()]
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
    if tree := yaml.compose(text, yaml.SafeLoader):
        typed = _with_text_as_typed(values, tree)
        _note_renamed_folder(values, typed)
        values = typed
    return {str(name): value for name, value in values.items()}


def _with_text_as_typed(value: Any, node: yaml.Node, key: str = "", is_text: bool = False) -> Any:
    """YAML reads `1.10`, `007` and `no` as 1.1, 7 and false. Under a key that takes text, they stay as typed."""
    is_text = is_text or key in _TEXT_KEYS
    if isinstance(node, yaml.MappingNode) and isinstance(value, dict):
        if is_text and len(value) == len(node.value):  # the names of validation sets
            value = dict(zip((name.value for name, _ in node.value), value.values(), strict=True))
        nodes = {name.value: inner for name, inner in node.value if isinstance(name, yaml.ScalarNode)}
        return {
            name: _with_text_as_typed(inner, nodes[name], f"{key}.{name}".lstrip("."), is_text)
            if name in nodes
            else inner
            for name, inner in value.items()
        }
    if isinstance(node, yaml.SequenceNode) and isinstance(value, list):
        return [_with_text_as_typed(*pair, key, is_text) for pair in zip(value, node.value, strict=True)]
    is_switch = isinstance(value, bool) and key.rpartition(".")[2] not in ("project_name", "experiment_name")
    return node.value if is_text and isinstance(value, int | float) and not is_switch else value


def _note_renamed_folder(parsed: dict[Any, Any], typed: dict[str, Any]) -> None:
    """Version 0.1 named the run folder after the parsed number. Starting afresh beside it must not go unnoticed."""
    if not isinstance(parsed.get("trainer"), dict):
        return
    old, new = (
        Config(trainer=TrainerConfig(**{key: each[key] for key in _FOLDER_KEYS if each.get(key)})).run_folder
        for each in (parsed["trainer"], typed["trainer"])
    )
    if old != new and any(Path(str(old)).glob("global_step_*")) and not any(Path(str(new)).glob("global_step_*")):
        warn_once(
            f"The run folder is {new}, as typed. {old} holds a run that this config may have begun. To resume that, "
            f"set trainer.save_checkpoint_path={old}."
        )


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
    single_texts = {name for name, field, _ in leaves(Config()) if field.type in (str, str | None)}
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
        if key in single_texts and not isinstance(value, str | None):
            value = text  # even one that YAML would read as a list
        elif not isinstance(value, str | None):
            value = _with_text_as_typed(
                value, yaml.compose(text, yaml.SafeLoader), key, key.startswith("data.val_files")
            )
        nested: Any = value
        for name in reversed(key.split(".")):
            nested = {name: nested}
        faults |= rename_old_keys(nested)
        values |= _merged(values, nested)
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
