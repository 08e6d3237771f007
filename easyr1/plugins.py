"""Loading the users' functions that a config names as `file.py:fn`: rewards, transforms, estimators and losses.

A script may import its siblings, which are the modules in its folder.
"""

import contextlib
import difflib
import importlib.util
import linecache
import os
import pkgutil
import sys
import tokenize
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote

from easyr1.messages import UserError

VERL_REPLACEMENT = (
    "easyr1 does not ship `verl`. Import `RewardInput` and `RewardScore` from `easyr1.rewards.inputs`, and copy "
    "scoring code from easyr1's reward_functions/ folder (math.py, r1v.py, dapo.py, onethinker.py)."
)


def split_spec(spec: str, default_name: str = "main") -> tuple[str, str]:
    """`file.py:fn` as (path, name). The path may have colons of its own."""
    path, colon, name = spec.rpartition(":")
    if colon and (name.isidentifier() or not name):
        return path, name or default_name
    return spec, default_name


@dataclass(frozen=True)
class Script:
    """A user's function. It carries its source, so it also loads on a node that lacks the file."""

    key: str  # the config key, for messages
    path: str  # absolute
    name: str
    source: str = field(repr=False)

    @classmethod
    def read(cls, spec: str, key: str) -> "Script":
        """Read the file and check its syntax. Nothing in it runs yet."""
        path, name = split_spec(spec)
        path = os.path.realpath(os.path.expanduser(path))
        try:
            with tokenize.open(path) as file:
                source = file.read()
            compile(source, path, "exec", dont_inherit=True)
        except OSError as error:
            raise UserError(f"{key}: cannot read {path} ({error.strerror}). Write it as file.py:function.") from None
        except (SyntaxError, ValueError) as error:
            raise UserError(f"{key}: {path} is not valid Python: {error}") from None
        return cls(key, path, name, source)

    def load(self) -> Callable[..., Any]:
        """Run the script and return its function."""
        module = self.module()
        function = getattr(module, self.name, None)
        if callable(function):
            return function
        defined = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        candidates = ["compute_score"] if "compute_score" in defined else defined
        nearest = difflib.get_close_matches(self.name, candidates, n=1, cutoff=0)
        fix = f"Did you mean {Path(self.path).name}:{nearest[0]}?" if nearest else "It defines none."
        raise UserError(f"{self.key}: {self.path} has no function `{self.name}`. {fix}")

    def module(self, own_process: bool = False) -> ModuleType:
        """The script as a module, which is run once per process.

        With `own_process`, the process serves this script alone, so its `sys.argv` and its siblings stay in place after
        the import.
        """
        name = f"{__name__}.{quote(os.fsencode(self.path)).replace('.', '%2E')}"
        if getattr(sys.modules.get(name), "__source__", None) != self.source:
            module = sys.modules[name] = ModuleType(name)  # registered first: dataclasses and pickle look it up
            try:
                self._run(module, own_process)
            except (Exception, SystemExit) as error:
                del sys.modules[name]
                raise UserError(f"{self.key}: {self.path} failed to import.\n{explain(error)}") from None
        return sys.modules[name]

    def _run(self, module: ModuleType, own_process: bool) -> None:
        linecache.cache[self.path] = (len(self.source), None, self.source.splitlines(keepends=True), self.path)
        module.__file__ = self.path
        with _as_a_script(Path(self.path), own_process):
            exec(compile(self.source, self.path, "exec", dont_inherit=True), vars(module))
        vars(module)["__source__"] = self.source


def _is_ours(file: str) -> bool:
    """Whether a frame is part of how we call a script."""
    return file == contextlib.__file__ or Path(file).is_relative_to(Path(__file__).parent)


def explain(error: BaseException) -> str:
    """The traceback of an error in a user's script, from the script's first frame on, and the fix if we know it."""
    frames = error.__traceback__
    while frames and _is_ours(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    missing = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else None
    if type(error) is ImportError and error.name in sys.stdlib_module_names:
        return f"{text}\n`{error.name}` is Python's own module. If you mean your own file of that name, rename it."
    if missing == "verl" and "verl.workers.reward.model_reward" in text:
        return f"{text}\nDelete that import. OneThinker's script needs it only if USE_MODEL_FOR_OPEN_ENDED is true."
    if missing == "verl":
        return f"{text}\n{VERL_REPLACEMENT}"
    if missing in ("math_verify", "mathruler", "openai", "pylatexenc", "rouge_score"):
        return f'{text}\nIn easyr1\'s folder, `pip install ".[rewards]"` brings it.'
    return text


@contextlib.contextmanager
def _as_a_script(script: Path, own_process: bool) -> Iterator[None]:
    """While a script is imported, give it its own `sys.argv` and let it import its siblings.

    A sibling overrides an installed package of the same name, but not the standard library.
    """
    folder = str(script.parent)
    if folder not in sys.path:
        sys.path.append(folder)  # last, where it hides nothing
    importlib.invalidate_caches()
    siblings = {sibling.name for sibling in pkgutil.iter_modules([folder])}
    siblings -= {*sys.stdlib_module_names, script.stem, "easyr1", "__main__"}
    finder = _SiblingFinder(folder, {name for name in siblings if _is_taken(name, folder)})
    shadowed, argv = finder.unload(), sys.argv
    sys.meta_path.insert(0, finder)
    sys.argv = [str(script)]
    try:
        yield
    finally:
        if not own_process:
            sys.argv = argv
            sys.meta_path.remove(finder)
            finder.unload()
            sys.modules.update(shadowed)


def _is_taken(name: str, folder: str) -> bool:
    """Whether `import name` gives something other than the module in this folder."""
    usual = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    sibling = PathFinder.find_spec(name, [folder])
    return getattr(usual, "origin", None) != getattr(sibling, "origin", None)


@dataclass(eq=False)
class _SiblingFinder:
    """Finds those siblings of a script whose names an installed package, or another script's sibling, also has."""

    folder: str
    names: set[str]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self.folder]) if name in self.names else None

    def unload(self) -> dict[str, ModuleType]:
        """Remove the modules with these names from `sys.modules`, and return them."""
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self.names}


class _ScriptImporter:
    """Imports a script by its module name, which encodes its path, so that a process it spawns can unpickle it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name.startswith(f"{__name__}./") else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path = unquote(module.__name__.removeprefix(f"{__name__}."), errors="surrogateescape")
        Script.read(f"{path}:main", "script")._run(module, own_process=True)


__path__: list[str] = []  # only a package may have submodules
sys.meta_path.append(_ScriptImporter())
