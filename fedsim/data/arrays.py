"""Checking the arrays of any source, and bringing them into the one form that training uses."""

import sys
from dataclasses import dataclass

import numpy as np

from fedsim.errors import require

# A rare class can miss the training set by chance. Beyond this share, the two sets are coded differently.
MAX_UNSEEN = 0.05


@dataclass(frozen=True)
class Samples:
    inputs: np.ndarray
    labels: np.ndarray
    owners: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Samples":
        return Samples(
            self.inputs[rows], self.labels[rows], None if self.owners is None else self.owners[rows]
        )


@dataclass(frozen=True)
class Arrays:
    """A whole data set in memory, in the form that `Split` describes."""

    train: Samples
    test: Samples
    class_names: list[str]
    label_values: list[int] | None = None


def note(message: str) -> None:
    """Tell the user of a wait, or of a choice that was made for them."""
    print(message, file=sys.stderr, flush=True)


def channels_last(shape: tuple[int, ...]) -> bool:
    """Whether an image of three axes is (height, width, channels) and not (channels, height, width)."""
    first, middle, last = shape
    if min(first, last) <= 4:
        return last < first and middle != last
    return first == middle != last


def tidy(train: Samples, test: Samples) -> Arrays:
    """Refuse what cannot be trained on, naming the array as a .npz does, and convert the rest."""
    for name, samples in (("train", train), ("test", test)):
        _check_lengths(name, samples)
    inputs = _inputs(train.inputs, test.inputs)
    *labels, known = _classes(_labels("y_train", train.labels), _labels("y_test", test.labels))
    owners = number_owners(
        None if train.owners is None else _ids("client", train.owners),
        None if test.owners is None else _ids("client_test", test.owners),
    )
    return Arrays(
        Samples(inputs[0], labels[0], owners[0]),
        Samples(inputs[1], labels[1], owners[1]),
        class_names=[str(label) for label in known],
        label_values=known.tolist() if known.dtype.kind == "i" else None,
    )


def number_owners(train: np.ndarray | None, *others: np.ndarray | None) -> list[np.ndarray | None]:
    """Number the clients from 0 in sorted order, those that have training samples first."""
    if train is None:
        return [None] * (1 + len(others))
    given = [ids for ids in (train, *others) if ids is not None]
    known, codes = _distinct(given)
    absent = np.bincount(codes[: len(train)], minlength=len(known)) == 0
    numbers = np.argsort(np.argsort(absent, kind="stable"))[codes]
    pieces = iter(np.split(numbers, np.cumsum([len(ids) for ids in given])))
    return [None if ids is None else next(pieces) for ids in (train, *others)]


def _check_lengths(name: str, samples: Samples) -> None:
    inputs = samples.inputs
    require(inputs.ndim and inputs.size, f"x_{name} holds no samples (its shape is {inputs.shape})")
    owners = "client" if name == "train" else "client_test"
    for key, array in ((f"y_{name}", samples.labels), (owners, samples.owners)):
        if array is not None:
            require(
                array.shape[:1] == inputs.shape[:1],
                f"x_{name} has {len(inputs)} samples but {key} has shape {array.shape}; "
                "each needs one row per sample",
            )


def _inputs(train: np.ndarray, test: np.ndarray) -> list[np.ndarray]:
    both = {"x_train": train, "x_test": test}
    for key, array in both.items():
        require(array.dtype.kind in "biuf", f"{key} holds {array.dtype.name}; inputs must be real numbers")
    require(
        train.shape[1:] == test.shape[1:],
        f"a sample has shape {train.shape[1:]} in x_train but {test.shape[1:]} in x_test; make them alike",
    )
    if all(map(_are_pixels, both.values())):
        return [_channels_first(array) for array in both.values()]
    whole = train.dtype.kind in "iu" and test.dtype.kind in "iu"
    require(
        train.dtype == test.dtype or not any(map(_are_pixels, both.values())),
        f"x_train is {train.dtype.name} but x_test is {test.dtype.name}, so only one would be scaled as "
        "images; save both as uint8 from 0 to 255, or both as floats",
    )
    if whole and not _has_channels(train):
        if train.dtype == np.uint8 and train.max() == 255:
            note(
                "Note: the uint8 inputs have no height and width, so they are used as whole numbers. "
                "If they are flattened images, reshape them to have them scaled."
            )
        converted = [np.ascontiguousarray(array, np.int64) for array in both.values()]
    else:
        converted = [_finite(key, array) for key, array in both.items()]
    return [array[:, None] if array.ndim == 1 else array for array in converted]


def _are_pixels(array: np.ndarray) -> bool:
    if array.dtype == np.uint8:
        return array.ndim in (3, 4)
    # Pixels that passed through a list or a CSV file arrive as wider integers.
    return bool(array.dtype.kind in "iu" and _has_channels(array) and array.min() >= 0 and array.max() <= 255)


def _has_channels(array: np.ndarray) -> bool:
    return array.ndim == 4 and min(array.shape[1], array.shape[3]) in (1, 3)


def _channels_first(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        images = images[:, None]
    elif channels_last(images.shape[1:]):
        images = images.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(images, np.uint8)


def _finite(key: str, array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, np.float32)
    bad = ~np.isfinite(array).reshape(len(array), -1).all(axis=1)
    require(
        not bad.any(),
        f"{key} has NaN or infinite values (as float32) in {bad.sum()} of its samples, first in sample "
        f"{bad.argmax()}; drop or fill them",
    )
    return array


def _labels(key: str, labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf":
        require(
            np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all(),
            f"{key} has shape {labels.shape} but is not one-hot; each sample needs exactly one class",
        )
        return labels.argmax(axis=1)
    return _ids(key, labels)


def _ids(key: str, values: np.ndarray) -> np.ndarray:
    """Labels or client ids as a flat array of integers or of text."""
    require(values.size == len(values), f"{key} has shape {values.shape}; it needs one value per sample")
    require(values.dtype.kind in "biufSU", f"{key} holds {values.dtype.name}; use whole numbers or text")
    values = values.reshape(-1)
    if values.dtype.kind in "SU":
        values = np.strings.strip(
            np.strings.decode(values, errors="replace") if values.dtype.kind == "S" else values
        )
        missing = np.isin(values, ("", "nan"))
        require(not missing.any(), f"{key} has no value for sample {missing.argmax()}; drop or fill it")
        return values
    if values.dtype.kind == "f":
        bad = ~np.isfinite(values) | (values != np.round(values))
        require(
            not bad.any(),
            f"{key} holds {values[bad.argmax()]} at sample {bad.argmax()}; classes and clients are "
            "whole numbers or text",
        )
    return values.astype(np.int64)


def _distinct(pieces: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The values in order, and each item's place among them. Numbers saved as text sort as numbers."""
    known, codes = np.unique(np.concatenate(pieces), return_inverse=True)
    if known.dtype.kind != "U" or not np.strings.isdecimal(known).all():
        return known, codes
    order = np.array(sorted(range(len(known)), key=lambda index: int(known[index])))
    return known[order], np.argsort(order)[codes]


def _classes(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    known, codes = _distinct([train, test])
    train, test = np.split(codes.astype(np.int64), [len(train)])
    seen = np.bincount(train, minlength=len(known)) > 0
    require(seen.sum() > 1, f"every training sample has the label {known[train[0]]}; two classes are needed")
    if not seen.all():
        unseen = ~seen[test]
        problem = (
            f"{unseen.sum()} of {len(test)} test samples have a label that no training sample has, "
            f"such as {known[~seen][0].item()!r}"
        )
        # With many classes, counting one set from 0 and the other from 1 leaves only a few unseen.
        tested = np.bincount(test, minlength=len(known)) > 0
        shifted = (seen[1:] == tested[:-1]).all() or (seen[:-1] == tested[1:]).all()
        shifted = shifted and seen.sum() == tested.sum()
        require(unseen.mean() <= MAX_UNSEEN and not shifted, f"{problem}; label both sets in the same way")
        note(f"Note: {problem}.")
    return train, test, known
