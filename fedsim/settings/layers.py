"""Layers of values, such as defaults, a config and flags, and how a stronger one overrides a weaker."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedsim.errors import require
from fedsim.settings.sources import Values
from fedsim.util.fields import convert, flag

RIVALS = (("tau", "local_epochs"), ("epochs", "rounds"), ("dp_noise", "dp_epsilon"))
"""Two ways to say one thing, of which a run takes one."""


def merge(layers: Iterable[Mapping[str, Any]]) -> Values:
    """Later layers win. A value for one of two rivals also displaces the other from the earlier layers."""
    merged: Values = {}
    for layer in layers:
        for pair in RIVALS:
            if any(layer.get(key) is not None for key in pair):
                merged = {key: value for key, value in merged.items() if key not in pair}
        merged.update(layer)
    return merged


def settle_rivals(values: Values) -> Values:
    """Where one of two rivals has a value, turn the other off, so that its default does not apply."""
    settled = dict(values)
    for pair in RIVALS:
        given = [key for key in pair if values.get(key) is not None]
        require(len(given) < 2, f"give {flag(pair[0])} or {flag(pair[1])}, not both")
        for key in pair:
            if given:
                settled.setdefault(key, None)
            else:
                settled.pop(key, None)
    return settled


def without_no(key: str, value: Any, kinds: Mapping[str, Any]) -> tuple[str, Any]:
    """`no_augment` true as `augment` false, if `kinds` has such a switch. Anything else stays as it is."""
    switch = key.removeprefix("no_")
    if key in kinds or kinds.get(switch) is not bool:
        return key, value
    return switch, not convert(key, bool, value)
