"""`data.format_prompt`: the Jinja file that wraps each prompt."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from easyr1.data.faults import BadRow, nearest_column, reason
from easyr1.data.text_tables import Row
from easyr1.messages import UserError


class _Absent(StrictUndefined):
    """A column that this row lacks. Rows of one table may differ, so it can be tested, but not printed."""

    __bool__ = Undefined.__bool__  # type: ignore[assignment]
    __eq__ = Undefined.__eq__  # type: ignore[assignment]
    __ne__ = Undefined.__ne__  # type: ignore[assignment]
    __hash__ = Undefined.__hash__  # type: ignore[assignment]


def _printable(value: Any) -> Any:
    if value is None:
        raise ValueError("it would print a null cell as 'None'. Guard the column with {% if ... %}")
    return value


class PromptTemplate:
    def __init__(self, path: str, key: str = "data.format_prompt") -> None:
        self.key = key
        environment = ImmutableSandboxedEnvironment(undefined=_Absent, finalize=_printable)
        try:
            tree = environment.parse(Path(path).expanduser().read_text(encoding="utf-8-sig").strip())
            self.variables = meta.find_undeclared_variables(tree)
            self._template = environment.from_string(tree)
        except TemplateSyntaxError as error:
            raise UserError(f"{key}: {path} line {error.lineno}: {error.message}") from error
        except (OSError, UnicodeError) as error:
            raise UserError(f"{key}: cannot read {path} as UTF-8 text: {reason(error)}") from error
        self._optional = set(_guarded_names(tree))

    def render(self, content: str, row: Row) -> str:
        try:
            return self._template.render({**row, "content": content})
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow(f"{self.key} fails on it: {reason(error)}") from error

    def unknown_variables(self, columns: Collection[str]) -> list[str]:
        """A fault for each variable that no row has."""
        known = dict.fromkeys(["content", *columns])
        return [
            f"{self.key} uses {name!r}, which no row has. {nearest_column(name, known)}. "
            f"If it is optional, test it with `{name} is defined`"
            for name in sorted(self.variables - self._optional - known.keys())
        ]


def _guarded_names(tree: nodes.Template) -> Iterator[str]:
    for node in (*tree.find_all(nodes.Test), *tree.find_all(nodes.Filter)):
        if node.name in ("defined", "undefined", "default", "d") and isinstance(node.node, nodes.Name):
            yield node.node.name
