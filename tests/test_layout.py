"""What the import contracts in pyproject.toml cannot see: names in strings, and names that are used twice."""

import ast
from collections import defaultdict
from pathlib import Path

from easyr1.config.methods import DECLARATIONS

PACKAGE = Path(__file__).parents[1] / "easyr1"


def nodes(*packages, kind, outside=()):
    for path in sorted(PACKAGE.rglob("*.py")):
        package = path.relative_to(PACKAGE).parts[0]
        if (package in packages or not packages) and package not in outside:
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, kind):
                    yield f"{path.relative_to(PACKAGE)}:{node.lineno}", node


def test_only_engines_and_config_ask_for_an_engine_by_name():
    constants = nodes(kind=ast.Constant, outside=("engines", "config"))
    assert [place for place, node in constants if node.value == "vllm"] == []


def test_only_the_methods_and_their_own_keys_tell_one_from_another():
    """Everything else asks `config.needs`. So it has no use for a method's name, its keys or its class."""
    names = {*DECLARATIONS, "gae"} - {"grpo"}  # which is also an estimator
    own_keys = ("config/methods.py", "config/schema.py")

    def asks(node):
        if isinstance(node, ast.Constant):
            return node.value in names
        if isinstance(node, ast.Compare):  # such as `config.method.name == name`
            return any(
                ast.unparse(side).endswith((".method", ".method.name")) for side in (node.left, *node.comparators)
            )
        return node.attr in names

    found = nodes(kind=ast.Constant | ast.Attribute | ast.Compare, outside=("methods",))
    assert [place for place, node in found if asks(node) and not place.startswith(own_keys)] == []


def test_only_its_spec_shows_a_learner_the_config():
    uses = [place for place, node in nodes("learner", kind=ast.Name) if node.id == "Config"]
    assert uses and all(place.startswith("learner/spec.py") for place in uses)


def test_no_class_name_is_defined_twice():
    places = defaultdict(list)
    for place, node in nodes(kind=ast.ClassDef):
        places[node.name].append(place)
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
