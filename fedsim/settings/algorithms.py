"""Finding an algorithm's class from its name or its place."""

import importlib
import os
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

from fedsim.algorithm import FIRST_HOOKS, Algorithm, collect_fields
from fedsim.errors import BadInput, require
from fedsim.settings.sources import key_of
from fedsim.settings.uncalled import refuse_uncalled
from fedsim.util import usercode
from fedsim.util.fields import types_of
from fedsim.util.names import choose, normalise_name

_SHIPPED = Path(__file__).parent.parent / "algorithms"
_NEVER_FLAGS = {
    *FIRST_HOOKS,
    "overrides",
    "overlap",
    "defaults",
    "needs_reach",
    "needs_sgd",
    "sends_changes",
    "needs_mean",
    "needs_classes",
}


def files() -> dict[str, Path]:
    """Every algorithm that has a name: the shipped ones, then those in ./algorithms."""
    found: dict[str, Path] = {}
    for folder in (_SHIPPED, Path("algorithms")):
        for path in sorted(folder.glob("[!_.]*.py")):
            found.setdefault(path.stem, path)
    return found


def find(spec: Any) -> tuple[Any, type[Algorithm]]:
    """Return the spelling of `spec` that works from any folder, and the class that it names."""
    if not usercode.is_reference(spec):
        require(
            normalise_name(spec) in map(normalise_name, files()) or not os.path.isfile(f"{spec}.py"),
            f"unknown algorithm {spec!r}. To use your file, name it in full: {spec}.py",
        )
        name = choose("algorithm", spec, files())
        if files()[name].parent == _SHIPPED:
            _refuse_namesake(name)
            with usercode.user_errors(f"cannot load algorithms/{name}.py"):
                module = importlib.import_module(f"fedsim.algorithms.{name}")
            return name, _checked(class_in(vars(module), name, Algorithm))
        spec = str(files()[name])
    if isinstance(spec, str) and spec.endswith(".py"):
        with usercode.user_errors(f"cannot load {spec}"):
            module = usercode.load_file(Path(spec))
        spec = f"{spec}:{class_in(vars(module), Path(spec).stem, Algorithm).__name__}"
    found = usercode.load(spec)
    require(
        isinstance(found, type) and issubclass(found, Algorithm),
        f"{usercode.describe(spec)} is not a subclass of fedsim.Algorithm",
    )
    return usercode.describe(spec) if isinstance(spec, str) else spec, _checked(found)


def shipped() -> list[str]:
    return [name for name, path in files().items() if path.parent == _SHIPPED]


def flags_of(name: str) -> Collection[str]:
    """The algorithm's own flags; none if its file is broken, which only its own users should hear of."""
    try:
        return types_of(find(name)[1])
    except BadInput:
        return ()


def defaults_of(algorithm: type[Algorithm]) -> list[dict[str, object]]:
    """The defaults that the algorithm and its parents declare, the most general first."""
    layers = []
    for parent in reversed(algorithm.__mro__):
        layers.append(dict(getattr(vars(parent).get("order"), "defaults", {})))
        layers.append(dict(vars(parent).get("defaults", {})))
    return layers


def merged_defaults(algorithm: type[Algorithm]) -> dict[str, object]:
    return {key_of(key): value for layer in defaults_of(algorithm) for key, value in layer.items()}


def _refuse_namesake(name: str) -> None:
    """An edited copy of a built-in must not be passed over in silence. Another framework's file may be."""
    local = Path("algorithms", f"{name}.py")
    text = local.read_bytes() if local.is_file() else b""
    require(
        b"fedsim" not in text or text == (_SHIPPED / local.name).read_bytes(),
        f"{local} differs from the built-in {name}; rename it, or choose it with --algo {local}",
    )


def class_in(namespace: dict[str, Any], stem: str, base: type) -> Any:
    """The one subclass of `base` that a file defines, or the one that is named like the file."""
    own = [
        value
        for value in namespace.values()
        if isinstance(value, type) and issubclass(value, base) and value.__module__ == namespace["__name__"]
    ]
    named = [value for value in own if normalise_name(value.__name__) == normalise_name(stem)] or own
    require(named, f"{stem}.py defines no subclass of fedsim.{base.__name__}")
    require(
        len(named) == 1,
        f"{stem}.py defines several {base.__name__.lower()}s; choose one with {stem}.py:Class",
    )
    return named[0]


def _checked(algorithm: type[Algorithm]) -> type[Algorithm]:
    with usercode.user_errors(f"cannot use {algorithm.__name__}"):
        collect_fields(algorithm)
    refuse_slips(algorithm, _NEVER_FLAGS)
    refuse_uncalled(cast(type, algorithm))
    return algorithm


def refuse_slips(kind: type, never_flags: Collection[str]) -> None:
    """Each of these would silently leave the user with another class than the one they wrote."""
    for field in fields(kind):
        place = f"{kind.__name__}.{field.name}"
        require(
            field.name not in never_flags,
            f"{place} is not a flag; annotate it as a ClassVar, or not at all",
        )
        # A dataclass ignores a new default that has no annotation.
        written = getattr(kind, field.name, field.default)
        if isinstance(written, int | float | str) and written != field.default:
            raise BadInput(
                f"{place} would keep its parent's default; annotate it, as in "
                f"`{field.name}: {types_of(kind)[field.name].__name__} = {written!r}`"
            )
