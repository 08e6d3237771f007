"""Reading YAML, from a file or from the value of a `key=value` override, into plain values."""

import io
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from easyr1.config.fields import leaves
from easyr1.config.other_names import RENAMED
from easyr1.config.schema import Config, Sets
from easyr1.files import decode_text
from easyr1.messages import UserError

_SYNTAX_HINT = (
    "Check the indentation and quotes there and on the line before. A key needs a plain colon and a space after it. "
    "Replace a tab or a no-break space with plain spaces, and remove any Markdown fence."
)
_SINGLE_TEXT_KEYS = {key for key, field, _ in leaves(Config()) if field.type in (str, str | None)}
_TEXT_LIST_KEYS = {key for key, field, _ in leaves(Config()) if field.type in (list[str], Sets)}
_TEXT_KEYS = _SINGLE_TEXT_KEYS | _TEXT_LIST_KEYS
_TEXT_KEYS |= {old for old, new in RENAMED.items() if new in _TEXT_KEYS}


def read_yaml_file(path: Path) -> dict[str, Any]:
    """A config file's nested values, with `${...}` unresolved."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"config={path}: {error.strerror}. `easyr1 init DIR` writes a config to start from.") from error
    try:
        text = decode_text(data)
        values = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise UserError(f"{path} line {line} is not UTF-8. Save the file as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        where = f"{path} line {error.problem_mark.line + 1}" if error.problem_mark else path
        raise UserError(f"{where} is not valid YAML: {error.problem}. {_SYNTAX_HINT}") from error
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise UserError(f"{path} is not a valid config: {str(error).splitlines()[0]}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold sections such as data, worker and trainer, but it is a list.")
    if tree := yaml.compose(text, yaml.SafeLoader):
        values = _with_text_as_typed(values, tree)
    return {str(name): value for name, value in values.items()}


def read_override(key: str, text: str) -> Any:
    """The value in `key=text`. Raises `ValueError` if it is not valid YAML."""
    try:
        value = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise ValueError(f"cannot read the value {text!r}. Check its brackets and quotes.") from error
    if isinstance(value, str | None):
        return value
    if _plain_key(key) in _SINGLE_TEXT_KEYS:
        return text  # even one that YAML would read as a list
    return _with_text_as_typed(value, yaml.compose(text, yaml.SafeLoader), key)


def _plain_key(key: str) -> str:
    """The run's own key that a stage's or a set's key stands for. A set's tables stand for `data.train_files`."""
    key = re.sub(r"^stages\.([^.]+\.)?(?=(data|algorithm|worker|synchronizer|trainer)\.)", "", key)
    if in_set := re.fullmatch(r"data\.(?:train|val)_files\.[^.]+(?:\.(.*))?", key):
        return "data.train_files" if in_set[1] in (None, "path") else f"data.{in_set[1]}"
    return key


def _with_text_as_typed(value: Any, node: yaml.Node, key: str = "") -> Any:
    """The parsed value, with the original spelling from its syntax `node` wherever a key takes text.

    YAML reads `1.10`, `007` and `no` as 1.1, 7 and false, which would change a name or a path.
    """
    is_text = _plain_key(key) in _TEXT_KEYS
    if isinstance(node, yaml.MappingNode) and isinstance(value, dict):
        if is_text and len(value) == len(node.value):  # the names of sets
            value = dict(zip((name.value for name, _ in node.value), value.values(), strict=True))
        children = {name.value: child for name, child in node.value if isinstance(name, yaml.ScalarNode)}
        as_typed = dict(value)
        for name in value.keys() & children.keys():
            part = "NAME" if is_text and key.endswith("_files") else name  # a set's name may hold a dot
            as_typed[name] = _with_text_as_typed(value[name], children[name], f"{key}.{part}".lstrip("."))
        return as_typed
    if isinstance(node, yaml.SequenceNode) and isinstance(value, list):
        return [_with_text_as_typed(item, child, key) for item, child in zip(value, node.value, strict=True)]
    is_switch = isinstance(value, bool) and key.rpartition(".")[2] not in ("project_name", "experiment_name")
    return node.value if is_text and isinstance(value, int | float) and not is_switch else value
