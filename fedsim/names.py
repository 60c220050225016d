"""Matching what a user typed against known names."""

import difflib
from collections.abc import Iterable

from fedsim.errors import BadInput


def fold(name: str) -> str:
    """Drop letter case and separators, so that `CIFAR-10` and `cifar_10` both equal `cifar10`."""
    return name.strip().lower().replace("-", "").replace("_", "")


def choose(kind: str, typed: str, known: Iterable[str]) -> str:
    """Return the known name that `typed` spells, or refuse it and offer the nearest."""
    names = {fold(name): name for name in known}
    if fold(typed) in names:
        return names[fold(typed)]
    nearest = difflib.get_close_matches(fold(typed), names, n=1)
    hints = [f"Did you mean {names[match]}?" for match in nearest]
    if len(names) <= 24:
        hints.append(f"Choose from {', '.join(names.values())}.")
    raise BadInput(" ".join([f"unknown {kind} {typed!r}.", *hints]))
