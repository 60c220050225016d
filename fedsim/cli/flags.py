"""Help text for the fields of a settings group or an algorithm."""

import textwrap
import typing
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from fedsim.util.fields import flag, help_of, types_of

_PLACEHOLDERS = {int: "N", float: "X", str: "TEXT"}
_WIDTH = 108
_USAGE_WIDTH = 23


def describe(group: type, defaults: Mapping[str, object] | None = None, indent: int = 2) -> str:
    """A line or two for each flag. `defaults` replace those of the fields."""
    kinds = types_of(group)
    helps = help_of(group)
    lines = []
    for field in fields(group):
        usage = _usage(field.name, kinds[field.name])
        meaning = helps.get(field.name, "").removesuffix(".")
        default = (defaults or {}).get(field.name, field.default)
        lines += textwrap.wrap(
            f"{usage:<{_USAGE_WIDTH}}  {meaning}{_default_note(default)}",
            _WIDTH,
            initial_indent=" " * indent,
            subsequent_indent=" " * (indent + _USAGE_WIDTH + 2),
        )
    return "\n".join(lines)


def _usage(name: str, kind: Any) -> str:
    if kind is bool:
        return flag(name) if name.startswith("no_") else flag(name).replace("--", "--[no-]", 1)
    choices = "|".join(map(str, typing.get_args(kind)))
    return f"{flag(name)} {choices or _PLACEHOLDERS[kind]}"


def _default_note(default: object) -> str:
    if default is None:
        return ""
    if default is MISSING:
        return " (required)"
    if isinstance(default, bool):
        return " (on)" if default else " (off)"
    return f" ({default})"
