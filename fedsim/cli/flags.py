"""Help text for the fields of a settings group or an algorithm."""

import textwrap
import typing
from collections.abc import Mapping
from dataclasses import MISSING, fields

from fedsim.fields import flag, help_of, types_of

_PLACEHOLDERS = {int: "N", float: "X", str: "TEXT"}


def describe(group: type, defaults: Mapping[str, object] | None = None, indent: int = 2) -> str:
    """A line or two for each flag. `defaults` replace those of the fields."""
    lines, helps = [], help_of(group)
    for field in fields(group):
        kind, default = types_of(group)[field.name], (defaults or {}).get(field.name, field.default)
        if kind is bool:
            usage = f"--[no-]{flag(field.name)[2:]}"
            default = {True: "on", False: "off"}.get(default)  # type: ignore[call-overload]
        else:
            usage = (
                f"{flag(field.name)} {_PLACEHOLDERS.get(kind) or '|'.join(map(str, typing.get_args(kind)))}"
            )
        shown = "" if default is None else " (required)" if default is MISSING else f" ({default})"
        text = f"{usage:<23}  {helps.get(field.name, '').removesuffix('.')}{shown}"
        lines += textwrap.wrap(text, 108, initial_indent=" " * indent, subsequent_indent=" " * (indent + 25))
    return "\n".join(lines)
