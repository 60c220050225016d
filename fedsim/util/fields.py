"""Dataclass fields as flags: their names, types and help, and the checking of values against them."""

import ast
import inspect
import math
import numbers
import os
import textwrap
import types
import typing
from dataclasses import fields
from functools import cache
from itertools import pairwise
from typing import Any, Literal

from fedsim.errors import BadInput, require
from fedsim.flags import bounds_of, order_fields
from fedsim.util.names import choose

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_WORDS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
# A sweep asks for each group's many times over.
_type_hints = cache(typing.get_type_hints)


class CliText(str):
    """Text from the command line. Unlike a string in a file, it may stand for a number or a truth value."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def positive(settings: object, *names: str) -> None:
    """Refuse any of the named fields that is set and not above 0."""
    for name in names:
        value = getattr(settings, name)
        require(value is None or value > 0, f"{flag(name)} must be above 0, not {value}")


def at_least(settings: object, low: float, *names: str) -> None:
    """Refuse any of the named fields that is set and below `low`."""
    for name in names:
        value = getattr(settings, name)
        require(value is None or value >= low, f"{flag(name)} must be at least {low}, not {value}")


def at_most(settings: object, high: int, *names: str) -> None:
    """Refuse any of the named fields that is set and above `high`."""
    for name in names:
        require((getattr(settings, name) or 0) <= high, f"{flag(name)} is limited to {high:,}")


def types_of(group: type) -> dict[str, Any]:
    """Each field's type, with `| None` removed."""
    hints = _type_hints(group)
    found = {}
    for field in fields(group):
        hint = hints[field.name]
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            hint = typing.get_args(hint)[0]
        require(
            hint in _WORDS or typing.get_origin(hint) is Literal,
            f"{group.__name__}.{field.name} cannot be a flag: make it a bool, int, float, str or Literal, "
            "or a ClassVar if it is a constant",
        )
        found[field.name] = hint
    return found


def help_of(group: type) -> dict[str, str]:
    """The string under each field, in the class or its parents, followed by the field's bounds."""
    found = {}
    order: Any = getattr(group, "order", None)
    orders = order.__mro__[:-1] if order_fields(order) else ()
    for parent in reversed(group.__mro__[:-1] + orders):
        try:
            definition = ast.parse(textwrap.dedent(inspect.getsource(parent))).body[0]
        except (OSError, TypeError):  # a class typed at a prompt has no source
            continue
        for pair in pairwise(getattr(definition, "body", [])):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[name] = " ".join(text.split())
    for name, bounds in bounds_of(group).items():
        meaning = found.get(name, "").removesuffix(".")
        found[name] = f"{meaning}; {bounds}" if meaning else str(bounds)
    return found


def convert(name: str, kind: Any, value: Any) -> Any:
    """Return `value` as the field's type, or refuse it."""
    if value is None:
        return None
    if typing.get_origin(kind) is Literal:
        options = {str(option): option for option in typing.get_args(kind)}
        return options[choose(flag(name), str(value), options)]
    problem = f"{flag(name)} takes {_WORDS[kind]}, not {value!r}"
    require(value is not True or kind is bool, f"{flag(name)} needs a value: {_WORDS[kind]}")
    if kind is str:
        require(isinstance(value, str | os.PathLike) and "\0" not in str(value), problem)
        return str(os.fspath(value))
    if kind is bool:
        value = _TRUTH.get(value.lower()) if isinstance(value, CliText) else value
        require(isinstance(value, bool), problem)
        return value
    require(isinstance(value, CliText | numbers.Real) and value is not False, problem)
    try:
        if kind is int and str(value).isdecimal():
            return int(value)  # A float would round a long seed.
        number = float(value)
    except (ValueError, OverflowError):
        raise BadInput(problem) from None
    require(math.isfinite(number) and (kind is float or number.is_integer()), problem)
    return kind(number)
