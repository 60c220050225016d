"""Digests of live objects, such as lambdas, closures, partials and the classes of a notebook.

They count as a worker gets them from cloudpickle: by name if they can be imported, and otherwise by
value. The pickle itself will not do, for it holds line numbers, paths and the order of sets.
"""

import dis
import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from fedsim.identity.files import Files
from fedsim.identity.syntax import EVERYTHING, digest
from fedsim.util import usercode

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
# Python keeps these in a class for its own use, and adds some of them only when they are first asked for.
_BOOKKEEPING = {
    *("__dict__", "__doc__", "__module__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl"),
    *("__annotations__", "__annotations_cache__", "__annotate_func__", "__dataclass_fields__"),
}


def home_of(value: Any) -> ModuleType | None:
    """The module from which a worker will import this function or class, if it can."""
    name = getattr(value, "__module__", None)
    if not isinstance(name, str) or name == "__main__":
        return None
    if any(f"{name}.".startswith(f"{each}.") for each in cloudpickle.list_registry_pickle_by_value()):
        return None
    found = sys.modules.get(name)
    for part in getattr(value, "__qualname__", "<none>").split("."):
        found = getattr(found, part, None)
    return sys.modules[name] if found is value else None


class Objects:
    """Walks objects and all that they refer to. What they import from the user's files goes to `files`."""

    def __init__(self, files: Files, variables: bool = True) -> None:
        """Without `variables`, the outer names that a function reads count only if they hold code."""
        self._files = files
        self._variables = variables
        # Each object is held, so that no other can take its id.
        self._seen: dict[int, tuple[Any, str]] = {}

    def digest(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, "cycle")
            parts = [self.digest(part) for part in self._parts(value)]
            self._seen[id(value)] = (value, digest([type(value).__name__, *parts]))
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        # An object can hold a tensor only if the user has imported torch.
        torch = sys.modules.get("torch")
        if type(value) in (list, tuple):
            return list(value)
        if type(value) is dict:
            return list(value.items())
        if isinstance(value, set | frozenset):
            return sorted(map(self.digest, value))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            data = value.ravel().view(np.uint8).data
            return [str(value.dtype), value.shape, hashlib.sha256(data).hexdigest()]
        if torch and isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
            return [str(value.dtype), tuple(value.shape), value.requires_grad, _values_of(value)]
        if isinstance(value, CodeType):
            return _code_parts(value)
        if isinstance(value, ModuleType):
            return self._imported(value, EVERYTHING)
        home = home_of(value) if callable(value) else None
        if home:
            return self._imported(home, value.__qualname__)
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, type):
            members = {name: member for name, member in vars(value).items() if name not in _BOOKKEEPING}
            return [value.__name__, value.__bases__, members]
        return _pickled_parts(value)

    def _imported(self, module: ModuleType, name: str) -> list[Any]:
        file = getattr(module, "__file__", None) or ""
        if module.__name__.partition(".")[0] == "torch" or not usercode.is_users(file):
            return [module.__name__, name]
        if file.endswith(".py"):
            self._files.add_file(Path(file), [name.partition(".")[0]])
        if name == EVERYTHING:
            # A package brings along those of its modules that have been imported.
            for other in [each for each in list(sys.modules) if each.startswith(f"{module.__name__}.")]:
                self._files.add_module(other, [EVERYTHING])
        return [module.__name__, name]

    def _function_parts(self, function: FunctionType) -> list[Any]:
        code = function.__code__
        outer = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # its variable is not yet assigned
                outer[name] = cell.cell_contents
        if not code.co_filename.startswith("<") and not usercode.is_users(code.co_filename):
            # A library's wrapper, as from a decorator, counts by what it wraps.
            return [code.co_name, outer]
        module = ""
        for instruction in _instructions(code):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
                outer[f"global {name}"] = function.__globals__[name]
            elif instruction.opname == "IMPORT_NAME":
                module = name
                self._files.add_module(module, [EVERYTHING])
            elif instruction.opname == "IMPORT_FROM":
                self._files.add_module(module, [name])
        if not self._variables:
            outer = {name: each for name, each in outer.items() if callable(each) or inspect.ismodule(each)}
        return [code, function.__defaults__, function.__kwdefaults__, vars(function), outer]


def _values_of(tensor: Any) -> np.ndarray | None:
    """A tensor's values as bytes, since NumPy lacks some of torch's types."""
    import torch

    if tensor.is_meta:
        return None
    dense = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    plain = torch.empty(dense.numel(), dtype=dense.dtype, device="cpu").copy_(dense.flatten())
    return plain.view(torch.uint8).numpy()


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of the code, and of the functions and classes that are defined in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _code_parts(code: CodeType) -> list[Any]:
    # Constants go by value and only where they are used, which leaves out the docstring.
    steps = [
        (step.opname, code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.arg)
        for step in dis.get_instructions(code)
    ]
    return [steps, code.co_names, code.co_varnames, code.co_argcount]


def _pickled_parts(value: Any) -> list[Any]:
    """What pickle would rebuild the object from."""
    reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
    try:
        recipe = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        # A lock or an open file, say. If it cannot be sent to a worker either, that is reported then.
        return []
    if isinstance(recipe, str):
        return [recipe, getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]
