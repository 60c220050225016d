"""Finding an algorithm's class from its name or its place."""

import importlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, cast

from fedsim.algorithm import FIRST_HOOKS, Algorithm
from fedsim.errors import BadInput, require
from fedsim.settings import plugins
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
        name, path = _named(spec)
        if path.parent == _SHIPPED:
            _refuse_namesake(name)
            with usercode.user_errors(f"cannot load algorithms/{name}.py"):
                module = importlib.import_module(f"fedsim.algorithms.{name}")
            return name, _checked(plugins.class_in(vars(module), name, Algorithm))
        spec = str(path)
    spelling, algorithm = plugins.load(spec, Algorithm)
    return spelling, _checked(algorithm)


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


def _named(typed: str) -> tuple[str, Path]:
    """The algorithm's name as fedsim spells it, and its file."""
    known = files()
    require(
        normalise_name(typed) in map(normalise_name, known) or not os.path.isfile(f"{typed}.py"),
        f"unknown algorithm {typed!r}. To use your file, name it in full: {typed}.py",
    )
    name = choose("algorithm", typed, known)
    return name, known[name]


def _refuse_namesake(name: str) -> None:
    """An edited copy of a built-in must not be passed over in silence. Another framework's file may be."""
    local = Path("algorithms", f"{name}.py")
    text = local.read_bytes() if local.is_file() else b""
    require(
        b"fedsim" not in text or text == (_SHIPPED / local.name).read_bytes(),
        f"{local} differs from the built-in {name}; rename it, or choose it with --algo {local}",
    )


def _checked(algorithm: type[Algorithm]) -> type[Algorithm]:
    plugins.check_fields(algorithm, Algorithm, _NEVER_FLAGS)
    refuse_uncalled(cast(type, algorithm))
    return algorithm
