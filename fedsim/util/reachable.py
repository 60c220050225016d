"""Finding what an algorithm's hooks can call.

The search reads bytecode, because a class from a notebook has no source. It knows names and not types,
so it may include too much: `other.helper` counts as a call of the algorithm's `helper`.
"""

import dis
import importlib.machinery
import inspect
import re
import sys
import sysconfig
import typing
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from fedsim.algorithm import Algorithm
from fedsim.util.fields import types_of

_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME"}
_CONSTANT_LOADS = {"LOAD_CONST", "RETURN_CONST"}
_LOOKUPS_BY_TEXT = {"getattr", "__getattribute__", "attrgetter", "methodcaller", "vars", "__dict__", "eval"}
_WRAPPED_IN = ("__func__", "func", "fget", "fset", "__defaults__", "__kwdefaults__")
_LIBRARY_FOLDERS = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen ")


class Reachable:
    """All that a class's hooks can reach through attributes, globals, closures and containers."""

    def __init__(self, algorithm: type, hooks: Collection[str]) -> None:
        self._algorithm = algorithm
        self._hooks = hooks
        self._classes = own_classes(algorithm)
        self._packages = {owner.__module__.partition(".")[0] for owner in self._classes}
        self._reached: dict[int, object] = {}
        self._attributes: set[str] = set()
        """The attributes that reached code reads, of whatever object."""
        self._namespaces: list[Mapping[str, Any]] = []
        """Of the modules and other classes in which those may be found."""
        self._words: set[str] = set()
        """From reached text, for a name that is put together and given to `getattr`."""
        self._looks_up_text = False
        self._imports_own_code = False

        pending = list(self._named_values())
        while pending:
            value = pending.pop()
            if id(value) not in self._reached:
                self._reached[id(value)] = value
                pending += self._leads_to(value)
            if not pending:
                pending = [value for value in self._named_values() if id(value) not in self._reached]

    def includes(self, owner: type, name: str) -> bool:
        """Whether this class's own definition of `name` is reached."""
        return id(vars(owner)[name]) in self._reached

    def mentions(self, name: str) -> bool:
        """Whether reached code may read an attribute of this name."""
        # A module that is imported only when a hook runs cannot be searched.
        if name in self._attributes or self._imports_own_code:
            return True
        if not self._looks_up_text:
            return False
        # A flag may hold the name.
        kinds = types_of(self._algorithm).values() if issubclass(self._algorithm, Algorithm) else []
        options = {str(option) for kind in kinds for option in typing.get_args(kind)}
        words = self._words | options
        return str in kinds or any(name.startswith(word) or name.endswith(word) for word in words)

    def reads_any(self, names: Collection[str]) -> bool:
        """Whether reached code is seen to read an attribute of one of these names."""
        return not self._attributes.isdisjoint(names)

    def _is_wanted(self, name: str) -> bool:
        return name in self._hooks or self.mentions(name)

    def _named_values(self) -> Iterator[object]:
        """The hooks, and whatever has a name that the code reached so far mentions."""
        for name in {name for owner in self._classes for name in vars(owner)}:
            member = inspect.getattr_static(self._algorithm, name)
            wanted = inspect.isfunction(member) if is_special(name) else self._is_wanted(name)
            if wanted:
                yield member
        for namespace in self._namespaces:
            yield from (namespace[name] for name in self._attributes if name in namespace)

    def _leads_to(self, value: Any) -> Iterator[object]:
        if isinstance(value, str):
            self._words.update(re.findall(r"\w+", value))
        elif isinstance(value, dict | MappingProxyType):
            yield from value.values()
        elif isinstance(value, tuple | list | set | frozenset):
            yield from value
        elif isinstance(value, ModuleType):
            self._namespaces.append(vars(value))
        elif isinstance(value, type):
            yield from self._helper_class(value)
        else:
            # A decorator's wrapper, a property, an instance of a helper class or a function.
            yield type(value)
            yield getattr(value, "__dict__", None)
            yield from (getattr(value, name, None) for name in _WRAPPED_IN if hasattr(type(value), name))
            if isinstance(value, FunctionType):
                yield from self._function(value)

    def _helper_class(self, kind: type) -> Iterator[object]:
        for parent in kind.__mro__:
            if parent not in self._algorithm.__mro__:
                members = vars(parent)
                self._namespaces.append(members)
                yield from filter(inspect.isfunction, (members[name] for name in members if is_special(name)))

    def _function(self, function: FunctionType) -> Iterator[object]:
        enclosed = []
        for cell in function.__closure__ or ():
            # A cell is empty until its variable is assigned.
            with suppress(ValueError):
                enclosed.append(cell.cell_contents)
        yield from enclosed
        scope = function.__globals__
        if not self._is_users(scope.get("__name__", ""), function.__code__.co_filename):
            return

        attributes = _arguments(function.__code__, _ATTRIBUTE_LOADS)
        names = _arguments(function.__code__, _GLOBAL_LOADS)
        used = [scope[name] for name in names if name in scope]
        yield from used
        yield from _arguments(function.__code__, _CONSTANT_LOADS)
        self._attributes |= attributes
        if (names | attributes) & _LOOKUPS_BY_TEXT:
            self._looks_up_text = True
        if not all(map(self._is_library, _arguments(function.__code__, {"IMPORT_NAME"}))):
            self._imports_own_code = True
        # `super().f` and `Parent.f` reach methods that a subclass hides.
        if "super" in names or any(value is owner for value in used + enclosed for owner in self._classes):
            for owner in self._classes:
                yield from (vars(owner)[name] for name in attributes & vars(owner).keys())

    def _is_users(self, module: str, filename: str) -> bool:
        """Libraries and fedsim's runtime call no helper by its name, and would take long to read."""
        package = module.partition(".")[0]
        if package == "fedsim":
            return module.startswith("fedsim.algorithms.")
        return package in self._packages or not filename.startswith(_LIBRARY_FOLDERS)

    def _is_library(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package in (*sys.stdlib_module_names, "torch", "numpy", "fedsim"):
            return True
        spec = importlib.machinery.PathFinder.find_spec(package)
        return spec is not None and not self._is_users(module, spec.origin or "")


def own_classes(algorithm: type) -> list[type]:
    """The class and its parents, without `Algorithm` itself."""
    return [owner for owner in algorithm.__mro__ if owner not in Algorithm.__mro__]


def is_special(name: str) -> bool:
    """Whether Python itself calls a method of this name."""
    return name.startswith("__") and name.endswith("__")


def _arguments(code: CodeType, operations: set[str]) -> set[Any]:
    """What these operations act on, in the code and in its lambdas, comprehensions and inner functions."""
    found = {each.argval for each in dis.get_instructions(code) if each.opname in operations}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found |= _arguments(constant, operations)
    return found
