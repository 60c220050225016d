"""Matching what a user typed against known names."""

import difflib
from collections.abc import Iterable, Mapping

from fedsim.errors import BadInput, require


def normalise_name(name: str) -> str:
    """Drop letter case and separators, so that `CIFAR-10` and `cifar_10` both equal `cifar10`."""
    return name.strip().lower().replace("-", "").replace("_", "")


def choose(kind: str, typed: str, known: Iterable[str]) -> str:
    """Return the known name that `typed` spells, or refuse it and offer the nearest."""
    names = {normalise_name(name): name for name in known}
    if normalise_name(typed) in names:
        return names[normalise_name(typed)]
    nearest = difflib.get_close_matches(normalise_name(typed), names, n=1)
    hints = [f"Did you mean {names[match]}?" for match in nearest]
    if len(names) <= 24:
        hints.append(f"Choose from {', '.join(names.values())}.")
    raise BadInput(" ".join([f"unknown {kind} {typed!r}.", *hints]))


def choose_with_number(kind: str, typed: str, known: Mapping[str, float | None]) -> tuple[str, float | None]:
    """Split `name:number`. `known` has each name's default number, or None where it takes none."""
    name, _, number = typed.partition(":")
    name = choose(kind, name, known)
    default = known[name]
    if default is None:
        require(not number, f"{kind} {name} takes no number")
        return name, None
    try:
        return name, float(number or default)
    except ValueError:
        raise BadInput(f"{kind} {typed}: expected a number after the colon, as in {name}:{default}") from None
