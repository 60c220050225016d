"""The form in which every reader hands over its samples, and what all readers share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedsim.data import pieces
from fedsim.data.pieces import Lazy, Rows
from fedsim.errors import BadInput, require


@dataclass(frozen=True)
class Samples:
    """One split, with a row for each sample."""

    inputs: Rows
    labels: Rows | None
    """The targets, of whatever task."""
    owners: np.ndarray | None = None
    """The samples' clients, if the data names them."""
    extras: dict[str, Rows] = field(default_factory=dict)
    """Further fields, which reach the task under these names."""
    groups: np.ndarray | None = None
    """What skewed and stratified splits go by, where that is not the labels."""

    def take(self, rows: np.ndarray) -> "Samples":
        return Samples(
            pieces.take(self.inputs, rows),
            None if self.labels is None else pieces.take(self.labels, rows),
            None if self.owners is None else self.owners[rows],
            {name: pieces.take(array, rows) for name, array in self.extras.items()},
            None if self.groups is None else self.groups[rows],
        )


@dataclass(frozen=True)
class Arrays:
    """A whole data set, checked and ready to be stored. `Dataset` explains the fields that it shares."""

    train: Samples
    test: Samples
    class_names: list[str]
    label_values: list[int] | None = None
    task: str = "classification"
    outputs: int | None = None
    """Left out, it is the number of classes."""
    group_names: list[str] | None = None
    """Left out, the groups are the classes."""
    vocabulary: int | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    numbers: tuple[int, ...] = ()
    """The columns of the inputs that are still to be standardised. They may have NaN for gaps."""
    people: np.ndarray | None = None
    """Whom each training sample is about, where several are about one person."""
    client_names: tuple[str, ...] = ()


_said: list[set[str]] = []
"""For each `notes_once` under way, what has been said in it. A sweep's threads all share them."""


def note(message: str) -> None:
    """Tell the user of a wait, or of a choice that was made for them."""
    if not any(message in said for said in _said):
        print(message, file=sys.stderr, flush=True)
    for said in _said:
        said.add(message)


@contextmanager
def notes_once() -> Iterator[None]:
    """Give each note once, however many runs read the same data."""
    said: set[str] = set()
    _said.append(said)
    try:
        yield
    finally:
        _said[:] = [each for each in _said if each is not said]


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Begin the message of a refusal with the file or function that it is about."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{source}: {error}") from None


def channels_last(shape: tuple[int, ...]) -> bool:
    """Whether an image of three axes is (height, width, channels) and not (channels, height, width)."""
    first, middle, last = shape
    if min(first, last) <= 4:
        return last < first and middle != last
    return first == middle != last


def number_owners(train: np.ndarray | None, *others: np.ndarray | None) -> list[np.ndarray | None]:
    """Number the clients from 0 in sorted order, those that have training samples first."""
    if train is None:
        return [None] * (1 + len(others))
    given = [ids for ids in (train, *others) if ids is not None]
    known, codes = distinct(given)
    absent = np.bincount(codes[: len(train)], minlength=len(known)) == 0
    numbers = np.argsort(np.argsort(absent, kind="stable"))[codes]
    parts = iter(np.split(numbers, np.cumsum([len(ids) for ids in given])))
    return [None if ids is None else next(parts) for ids in (train, *others)]


def flat_ids(key: str, values: np.ndarray) -> np.ndarray:
    """Labels or client ids as a flat array of integers or of text."""
    require(values.size == len(values), f"{key} has shape {values.shape}; it needs one value per sample")
    require(values.dtype.kind in "biufSU", f"{key} holds {values.dtype.name}; use whole numbers or text")
    values = values.reshape(-1)
    if values.dtype.kind in "SU":
        if values.dtype.kind == "S":
            values = np.strings.decode(values, errors="backslashreplace")
        values = np.strings.strip(values)
        missing = np.isin(values, ("", "nan", "NaN", "<NA>"))
        require(not missing.any(), f"{key} has no value for sample {missing.argmax()}; drop or fill it")
        return values
    if values.dtype.kind == "f":
        values = values.astype(np.float64)
        bad = ~(np.abs(values) < 2.0**63) | (values != np.round(values))
        require(
            not bad.any(),
            f"{key} holds {values[bad.argmax()]} at sample {bad.argmax()}; classes and clients are "
            "whole numbers or text",
        )
    return values.astype(np.int64)


def distinct(arrays: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The values in order, and each item's place among them. Numbers saved as text sort as numbers."""
    known, codes = np.unique(np.concatenate(arrays), return_inverse=True)
    if known.dtype.kind != "U" or not np.strings.isdecimal(known).all():
        return known, codes
    order = np.array(sorted(range(len(known)), key=lambda index: int(known[index])))
    return known[order], np.argsort(order)[codes]


def finite(key: str, array: Rows, dtype: type = np.float32) -> Lazy:
    """The array as floats, refused if any value is missing or too large for float32."""
    with np.errstate(over="ignore"):
        bad = pieces.per_row(array, lambda piece: ~np.isfinite(piece.astype(np.float32)).all(axis=1))
    require(
        not bad.any(),
        f"{key} has NaN or infinite values (as float32) in {bad.sum()} of its samples, first in sample "
        f"{bad.argmax()}; drop or fill them",
    )
    return as_type(array, dtype)


def as_type(array: Rows, dtype: type) -> Lazy:
    return Lazy(array, lambda piece: piece.astype(dtype))
