"""Sorting samples that have no single class into groups, for skewed and stratified splits."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from fedsim.data.pieces import Rows, per_row, pieces

BINS = 10
MOST_CLASSES = 1000
Grouping = tuple[list[np.ndarray], list[str]]
"""Each set's groups, and the groups' names."""


def by_size(sets: list[Rows]) -> Grouping:
    """Ten ranges of the first target, with about equally many training samples in each."""
    values = [per_row(each, lambda piece: piece[:, 0].astype(np.float64)) for each in sets]
    lowest = values[0].min()
    starts = np.unique(np.quantile(values[0], np.arange(BINS) / BINS, method="higher"))
    edges = [lowest, *starts[1:], values[0].max()]
    names = [f"{start} to {end}" for start, end in pairwise(_shortened(edges))]
    return [np.searchsorted(starts[1:], each, side="right") for each in values], names


def _shortened(numbers: list[float]) -> list[str]:
    """With as few digits as tell them apart."""
    for digits in range(3, 16):
        rounded = [float(f"{number:.{digits}g}") for number in numbers]
        if len(set(rounded)) == len(set(numbers)):
            break
    return [f"{number:,.15g}" for number in rounded]


def by_rarest(sets: list[Rows], names: list[str], present: Callable[[np.ndarray], np.ndarray]) -> Grouping:
    """The rarest class that each sample has. `present` says which it has, as [sample, class]."""
    counts = sum(present(piece.reshape(len(piece), -1)).sum(axis=0) for piece in pieces(sets[0]))

    def rarest(piece: np.ndarray) -> np.ndarray:
        has = present(piece)
        return np.where(has.any(axis=1), np.where(has, counts, np.inf).argmin(axis=1), len(names))

    groups = [per_row(each, rarest) for each in sets]
    has_none = any((each == len(names)).any() for each in groups)
    return groups, [*names, "none"] if has_none else names


def all_alike(sets: list[Rows]) -> Grouping:
    return [np.zeros(len(each), np.int64) for each in sets], ["all"]


def rough_groups(labels: Rows) -> np.ndarray:
    """Groups for holding out a test set, before the task is known."""
    if labels.size != len(labels):
        return np.zeros(len(labels), np.int64)
    values = np.asarray(labels[:]).reshape(-1)
    known, groups = np.unique(values, return_inverse=True)
    are_quantities = values.dtype.kind in "iuf" and len(known) > min(MOST_CLASSES, len(values) // 5)
    return groups * BINS // len(known) if are_quantities and len(known) > BINS else groups
