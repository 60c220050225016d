"""Following imports through the user's files, without running any."""

import ast
import importlib.util
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from fedsim.identity import built_in, syntax
from fedsim.identity.syntax import EVERYTHING
from fedsim.util import usercode


class Files:
    """The user's files that one algorithm, model or data function needs, and its names in each."""

    def __init__(self, beside: Path | None = None) -> None:
        """Imports are looked for first in the folder `beside`, and then where Python looks."""
        self._search = [str(beside), *sys.path] if beside else sys.path
        self._names: dict[Path, set[str]] = {}
        self.texts: dict[Path, bytes] = {}

    def add_file(self, path: Path, names: Iterable[str]) -> None:
        """Add these names of a file, with all that they use there and in the files that it imports."""
        path = path.resolve()
        names = set(names)
        if path in self._names and names <= self._names[path]:
            return
        if path not in self.texts:
            self.texts[path] = usercode.read_file(path)
        self._names.setdefault(path, set()).update(names)
        needed = self._needed(path)
        for statement in self.statements(path):
            if statement in needed:
                for node in ast.walk(statement):
                    self._follow(node, path, used=True)
            else:
                # Even an import whose name goes unused runs its module, which may patch or register things.
                self._follow(statement, path, used=False)

    def add_module(self, module: str, names: Iterable[str], within: Path | None = None) -> None:
        """Add these names of a dotted module if it is the user's. A relative one lies `within` a folder."""
        search = [str(within)] if within else None
        spec = None
        for part in filter(None, module.split(".")):
            # Importing a.b runs a first.
            self._add_spec(spec, ())
            spec = self._find_top(part) if search is None else PathFinder.find_spec(part, search)
            search = list(spec.submodule_search_locations or ()) if spec else []
        if within and not module:
            spec = PathFinder.find_spec("__init__", search)
        self._add_spec(spec, names)
        for name in names:
            # In `from package import name`, the name may be a module.
            self._add_spec(PathFinder.find_spec(name, search), [EVERYTHING])

    def outlines(self) -> list[Any]:
        """What is needed of each file. Their names and places are left out, so that a project can move."""
        own = [path for path, text in self.texts.items() if not built_in.is_unedited(path, text)]
        outlines = [syntax.outline(self._needed(path)) for path in own]
        return sorted(filter(None, outlines), key=repr)

    def statements(self, path: Path) -> list[ast.stmt]:
        """A broken file has none. Whatever runs it will report the line, and it may never be run."""
        with suppress(SyntaxError, ValueError):
            return syntax.statements(self.texts[path])
        return []

    def _needed(self, path: Path) -> list[ast.stmt]:
        return syntax.needed(self.texts[path], self._names[path]) if self.statements(path) else []

    def _follow(self, node: ast.AST, importer: Path, used: bool) -> None:
        match node:
            case ast.Import(names=aliases):
                for alias in aliases:
                    # `import a.b` lets the importer reach into both.
                    for module in (alias.name.partition(".")[0], alias.name):
                        self.add_module(module, [EVERYTHING] if used else [])
            case ast.ImportFrom(module=source, names=aliases, level=level):
                within = importer.parents[level - 1] if level else None
                self.add_module(source or "", [alias.name for alias in aliases if used], within)
                for alias in aliases:
                    self.add_module(f"{source or ''}.{alias.name}", [], within)
            case ast.Call(func=function, args=[ast.Constant(value=str(module))]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    self.add_module(module, [EVERYTHING])

    def _find_top(self, name: str) -> ModuleSpec | None:
        # torch is no part of the user's code even where it was built from source.
        if name == "torch" or name in sys.builtin_module_names:
            return None
        # A clone that lies beside the user's file need not be the fedsim that is running.
        spec = None if name == "fedsim" else PathFinder.find_spec(name, self._search)
        # Other finders know the packages that were installed with `pip install -e`.
        with suppress(ValueError):
            return spec or importlib.util.find_spec(name)
        return None

    def _add_spec(self, spec: ModuleSpec | None, names: Iterable[str]) -> None:
        if spec and spec.origin and spec.origin.endswith(".py") and usercode.is_users(spec.origin):
            self.add_file(Path(spec.origin), names)
