"""Loading a user's algorithm or task, and checking the fields that become its flags."""

from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from fedsim.errors import BadInput, require
from fedsim.flags import collect_fields
from fedsim.util import usercode
from fedsim.util.fields import types_of
from fedsim.util.names import normalise_name

Base = TypeVar("Base")


def load(spec: Any, base: type[Base]) -> tuple[Any, type[Base]]:
    """The spelling of `spec` that works from any folder, and the subclass of `base` that it names.

    `spec` is file.py, file.py:Class, package.module:Class, or the class itself.
    """
    if isinstance(spec, str) and spec.endswith(".py"):
        with usercode.user_errors(f"cannot load {spec}"):
            module = usercode.load_file(Path(spec))
        spec = f"{spec}:{class_in(vars(module), Path(spec).stem, base).__name__}"
    found = usercode.load(spec)
    require(
        isinstance(found, type) and issubclass(found, base),
        f"{usercode.describe(spec)} is not a subclass of fedsim.{base.__name__}",
    )
    spelling = usercode.describe(spec) if isinstance(spec, str) else spec
    return spelling, found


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


def check_fields(kind: type, base: type, never_flags: Collection[str]) -> None:
    """Refuse the slips that would silently leave users with another class than the one they wrote."""
    with usercode.user_errors(f"cannot use {kind.__name__}"):
        collect_fields(kind, base)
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
