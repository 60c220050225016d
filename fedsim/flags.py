"""The fields of an algorithm, an order or a task, which become its flags."""

import operator
from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from typing import Any

from fedsim.errors import BadInput

_COMPARISONS = {"above": operator.gt, "at least": operator.ge, "below": operator.lt, "at most": operator.le}


@dataclass(frozen=True)
class Bounds:
    """The values that a field may take."""

    limits: Mapping[str, float]
    """Such as `{"at least": 0, "below": 1}`."""

    def __contains__(self, value: float) -> bool:
        return all(_COMPARISONS[words](value, limit) for words, limit in self.limits.items())

    def __str__(self) -> str:
        return " and ".join(f"{words} {limit:g}" for words, limit in self.limits.items())


def bounded(
    default: Any = MISSING,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> Any:
    """A field that refuses values outside these limits, as in `mu: float = bounded(0.01, at_least=0)`.

    A subclass that gives the field another default keeps the limits. `None` always passes.
    """
    given = {"above": above, "at least": at_least, "below": below, "at most": at_most}
    limits = {words: limit for words, limit in given.items() if limit is not None}
    return field(default=default, metadata={"bounds": Bounds(limits)})


def bounds_of(kind: type) -> dict[str, Bounds]:
    """The bounds of a dataclass's fields. Those of the nearest parent that declares any apply."""
    declared = {}
    for parent in reversed(kind.__mro__):
        for name, each in vars(parent).get("__dataclass_fields__", {}).items():
            if "bounds" in each.metadata:
                declared[name] = each.metadata["bounds"]
    return {each.name: declared[each.name] for each in fields(kind) if each.name in declared}


def check_bounds(flags: object) -> None:
    for name, bounds in bounds_of(type(flags)).items():
        value = getattr(flags, name)
        if value is not None and value not in bounds:
            raise BadInput(f"--{name.replace('_', '-')} must be {bounds}, not {value}")


def order_fields(order: object) -> tuple[Field[Any], ...]:
    """An order's flags. A plug-in's `order` may be something else altogether, which has none."""
    return fields(order) if is_dataclass(order) and hasattr(order, "play") else ()


def collect_fields(kind: type, base: type) -> None:
    """Make dataclasses of `kind` and its parents down from `base`, so that no field is ignored."""
    for parent in reversed(kind.__mro__):
        if issubclass(parent, base) and "__dataclass_fields__" not in vars(parent):
            dataclass(frozen=True)(parent)
