"""Every value that a model's code can reach, saved so that changes can be named and undone."""

import argparse
import itertools
import pickle
import random
import sys
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.adapter.frozen import is_base

_SCALARS = (int, float, complex, str, bytes, np.generic, type(None))
_LONG = 10_000
"""Of a longer list or dict, such as a vocabulary, only the length is compared."""


class Attributes:
    """The attributes of a class or a closure's cell, read and written as a dict's items are."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, key: str) -> Any:
        return getattr(self._owner, key)

    def __setitem__(self, key: str, value: object) -> None:
        setattr(self._owner, key, value)


@dataclass(frozen=True)
class Place:
    """Where a value is kept: `holder[key]`."""

    name: str
    holder: Any
    key: Any
    module: nn.Module | None
    """The module that it belongs to. None for a global, a class's attribute or a closure's variable."""

    def get(self) -> Any:
        return self.holder[self.key]


class Snapshot:
    """A model's weights, buffers and attributes, and the variables that its methods and hooks use."""

    def __init__(self, model: nn.Module) -> None:
        walk = _Walk(model)
        self.places = walk.places
        self.values = {name: place.get() for name, place in self.places.items()}
        self._contents = {name: _content(value) for name, value in self.values.items()}
        self._containers = [(container, container.copy()) for container in walk.containers]

    def content(self, name: str) -> Any:
        """A number or a tensor as it was, even if it has since been changed in place."""
        value = self.values[name]
        return self._contents[name] if isinstance(value, Tensor) else value

    def differences(self, other: "Snapshot", tolerance: float = 0.0) -> list[str]:
        """The names of the values that differ, or that only one of the two has."""
        ours = self._contents
        theirs = other._contents
        shared = ours.keys() & theirs.keys()
        return [
            name
            for name in ours | theirs
            if name not in shared or not same(ours[name], theirs[name], tolerance)
        ]

    def restore(self) -> None:
        """Put everything back as it was."""
        for container, copy in self._containers:
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(copy)
        self.restore_only(self.places)

    @torch.no_grad()
    def restore_only(self, names: Collection[str]) -> None:
        for name in names:
            place = self.places[name]
            value = self.values[name]
            content = self._contents[name]
            if place.get() is not value:
                place.holder[place.key] = value
            if isinstance(value, Tensor | np.ndarray) and not same(value, content):
                if isinstance(value, Tensor) and value.shape != content.shape:
                    value.data = content.clone()
                else:
                    value[...] = content


@contextmanager
def undone(model: nn.Module) -> Iterator[None]:
    """Whatever happens to the model in this scope is undone at its end."""
    snapshot = Snapshot(model)
    try:
        yield
    finally:
        snapshot.restore()


def same(one: Any, other: Any, tolerance: float = 0.0) -> bool:
    """Whether two values are equal. A NaN equals a NaN, and `tolerance` is relative to the largest entry."""
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one.shape == other.shape and one.tobytes() == other.tobytes()
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
            return False
        one = one.detach().to_dense()
        other = other.detach().to_dense()
        if torch.equal(one, other):
            return True
        if not one.is_floating_point():
            return False
        limit = tolerance * float(one.nan_to_num(0, 0, 0).abs().max())
        return torch.allclose(one, other, rtol=0, atol=limit, equal_nan=True)
    return type(one) is type(other) and repr(one) == repr(other)


def places_of(model: nn.Module) -> dict[str, Place]:
    return _Walk(model).places


def _content(value: Any) -> Any:
    """A copy of what `value` holds now, apart from the items that have places of their own."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
        return pickle.dumps(value)
    if isinstance(value, itertools.count):
        return repr(value)
    if isinstance(value, list | tuple | deque | dict | set):
        return len(value)
    return value if isinstance(value, _SCALARS) else type(value)


def _is_framework(module_name: str | None) -> bool:
    package = (module_name or "").partition(".")[0]
    return package != "__main__" and package in {*sys.stdlib_module_names, "torch", "numpy", "fedsim"}


def _is_users(module_name: str | None) -> bool:
    file = getattr(sys.modules.get(module_name or ""), "__file__", None) or ""
    return not _is_framework(module_name) and "-packages" not in file


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


class _Walk:
    """Finds the places. A module's own come first, so that they have the names of its `state_dict`."""

    def __init__(self, model: nn.Module) -> None:
        self.places: dict[str, Place] = {}
        self.containers: list[Any] = []
        self._seen: set[int] = {id(module) for module in model.modules()}
        self._code: list[Any] = []
        self._read: set[int] = set()
        for path, module in model.named_modules():
            self._module(f"{path}." if path else "", module, module)
        while self._code:
            self._variables(self._code.pop())

    def _module(self, prefix: str, module: nn.Module, owner: nn.Module | None) -> None:
        self._code.append(type(module))
        for holder in (module._parameters, module._buffers, vars(module)):
            # A TorchScript module's holders are no dicts. They cannot gain keys, or be iterated.
            if isinstance(holder, dict):
                self.containers.append(holder)
            for key in holder.keys():  # noqa: SIM118
                # The base of an adapter is known to be constant, and may be too large to copy.
                if key not in ("_parameters", "_buffers", "_modules", "training") and not is_base(
                    holder[key]
                ):
                    self._add(Place(prefix + key, holder, key, owner))

    def _add(self, place: Place) -> None:
        # The hooks of several layers may be closures of one function.
        while place.name in self.places and self.places[place.name].holder is not place.holder:
            place = replace(place, name=f"{place.name}'")
        self.places[place.name] = place
        self._enter(place.name, place.get(), place.module)

    def _enter(self, name: str, value: Any, owner: nn.Module | None) -> None:
        if isinstance(value, _SCALARS) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self._code += (value._backward_hooks or {}).values()
        elif isinstance(value, FunctionType | MethodType | partial | type):
            self._code.append(value)
        elif isinstance(value, nn.Module):
            for path, module in value.named_modules(prefix=name):
                self._module(f"{path}.", module, owner)
        elif isinstance(value, list | tuple | deque | dict | set):
            self._items(name, value, owner)
        elif isinstance(value, SimpleNamespace | argparse.Namespace) or (
            not _is_framework(type(value).__module__) and hasattr(value, "__dict__")
        ):
            self._code.append(type(value))
            self.containers.append(vars(value))
            for key in vars(value):
                self._add(Place(f"{name}.{key}", vars(value), key, owner))

    def _items(self, name: str, items: Any, owner: nn.Module | None) -> None:
        if len(items) > _LONG:
            return
        if type(items).__module__ in ("builtins", "collections") and not isinstance(items, tuple):
            self.containers.append(items)
        if not isinstance(items, set):
            for key in items if isinstance(items, dict) else range(len(items)):
                self._add(Place(f"{name}[{key!r}]", items, key, owner))

    def _variables(self, code: Any) -> None:
        """Add what a class, a function or a callable object keeps outside the model."""
        if id(code) not in self._read:
            self._read.add(id(code))
            for place in self._outer_places(code):
                self._add(place)

    def _outer_places(self, code: Any) -> Iterator[Place]:
        if isinstance(code, MethodType):
            self._code.append(code.__func__)
            self._enter(type(code.__self__).__name__, code.__self__, None)
        elif isinstance(code, partial):
            self._code.append(code.func)
            self._enter(f"{getattr(code.func, '__name__', 'partial')}.args", code.args, None)
            self._enter(f"{getattr(code.func, '__name__', 'partial')}.keywords", code.keywords, None)
        elif isinstance(code, type):
            yield from _class_places(code)
        elif isinstance(code, FunctionType):
            if _is_users(code.__module__):
                yield from _function_places(code)
        else:
            self._enter(type(code).__name__, code, None)


def _class_places(kind: type) -> Iterator[Place]:
    for base in (base for base in kind.__mro__ if _is_users(base.__module__)):
        for key, value in vars(base).items():
            # A property or a bound method would be a new object at every look.
            is_stable = isinstance(value, FunctionType) or not hasattr(type(value), "__get__")
            if is_stable and (key == "__call__" or not key.startswith("__")):
                yield Place(f"{base.__name__}.{key}", Attributes(base), key, None)


def _function_places(function: FunctionType) -> Iterator[Place]:
    names = sorted(_names_in(function.__code__))
    for name in (name for name in names if name in function.__globals__):
        value = function.__globals__[name]
        if not isinstance(value, ModuleType):
            yield Place(f"the global {name}", function.__globals__, name, None)
        elif _is_users(value.__name__):
            for key in (key for key in names if key in vars(value)):
                yield Place(f"the global {name}.{key}", vars(value), key, None)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            _ = cell.cell_contents
        except ValueError:  # The enclosing function never assigned it.
            continue
        yield Place(f"the variable {name} of {function.__name__}", Attributes(cell), "cell_contents", None)
