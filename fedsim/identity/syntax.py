"""The part of one Python file that some of its names depend on, read without running it.

A statement is left out only if it plainly does nothing but bind a name that is never used.
"""

import ast
import hashlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

EVERYTHING = "*"
"""As a name, it stands for all the names of a file."""

# With these, code can reach a definition without spelling its name.
_REFLECTIVE_NAMES = {"globals", "locals", "eval", "exec"}
_REFLECTIVE_ATTRIBUTES = {"__subclasses__", "__init_subclass__", "__globals__"}


def digest(value: Any) -> str:
    """A short name for nested lists of plain values."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


@lru_cache(maxsize=256)
def statements(text: bytes) -> list[ast.stmt]:
    """What runs when the file is imported. An import of several names becomes one for each."""
    found: list[ast.stmt] = []
    for statement in ast.parse(text).body:
        if isinstance(statement, ast.Import):
            found += [ast.Import([alias]) for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            found += [ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names]
        elif not _is_docstring(statement) and not _is_main_block(statement):
            found.append(statement)
    return found


def needed(text: bytes, names: Iterable[str]) -> list[ast.stmt]:
    """The statements that may affect `names`, in the file's order."""
    wanted = set(names)
    chosen: list[ast.stmt] = []
    while True:
        more = [each for each in statements(text) if each not in chosen and _matters(each, wanted)]
        if not more:
            return [each for each in statements(text) if each in chosen]
        chosen += more
        wanted.update(name for statement in more for name in _names_used(statement))


def bound_name(statement: ast.stmt) -> str | None:
    """The name that a statement binds, if that is all that it does."""
    match statement:
        case ast.FunctionDef() | ast.ClassDef():
            # Any other decorator may enter the definition in a registry.
            plain = all("dataclass" in ast.unparse(decorator) for decorator in statement.decorator_list)
            return statement.name if plain else None
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            calls = any(isinstance(node, ast.Call) for node in ast.walk(statement))
            return None if calls else name
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]) if alias.name != EVERYTHING:
            return alias.asname or alias.name.partition(".")[0]
    return None


def outline(node: Any) -> Any:
    """A syntax tree as nested lists, without layout, comments or docstrings."""
    if isinstance(node, list):
        return [outline(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.JoinedStr):
        # Some versions of Python put empty pieces of text into an f-string.
        return ["JoinedStr", [outline(piece) for piece in node.values if getattr(piece, "value", None) != ""]]
    # Unlike `ast.dump`, this is not changed by the empty fields that a newer Python adds.
    parts = [(name, outline(value)) for name, value in ast.iter_fields(node) if value not in (None, [])]
    return [type(node).__name__, *parts]


def _matters(statement: ast.stmt, wanted: set[str]) -> bool:
    name = bound_name(statement)
    return name is None or name in wanted or EVERYTHING in wanted


def _names_used(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        match node:
            case ast.Name(id=name):
                yield EVERYTHING if name in _REFLECTIVE_NAMES else name
            case ast.Attribute(value=ast.Name(id="sys"), attr="modules"):
                yield EVERYTHING
            case ast.Attribute(attr=name) | ast.FunctionDef(name=name) if name in _REFLECTIVE_ATTRIBUTES:
                yield EVERYTHING


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _is_main_block(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If) or statement.orelse:
        return False
    return ast.unparse(statement.test) == "__name__ == '__main__'"
