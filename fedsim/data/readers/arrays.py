"""Checking the arrays of any source, and bringing them into the one form that training uses."""

import sys
from dataclasses import dataclass

import numpy as np

from fedsim.errors import require

# A rare class can miss the training set by chance. Beyond this share, the two sets are coded differently.
MAX_UNSEEN = 0.05
IGNORE_INDEX = -100


@dataclass(frozen=True)
class Samples:
    """One split, with a row for each sample. `owners` holds their clients, if the data names them."""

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
    _check_lengths("train", train)
    _check_lengths("test", test)
    train_inputs, test_inputs = _inputs(train.inputs, test.inputs)
    train_labels, test_labels, known = _classes(train.labels, test.labels)
    require(
        train.owners is not None or test.owners is None,
        "only the test samples have client ids; give those of the training samples too, as `client`",
    )
    train_owners, test_owners = number_owners(
        None if train.owners is None else _ids("client", train.owners),
        None if test.owners is None else _ids("client_test", test.owners),
    )
    return Arrays(
        Samples(train_inputs, train_labels, train_owners),
        Samples(test_inputs, test_labels, test_owners),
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
    _check_scales(train, test)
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


def _check_scales(train: np.ndarray, test: np.ndarray) -> None:
    """Refuse the common slip of dividing the pixels of only one set by 255."""
    both = {"x_train": train, "x_test": test}
    for scaled, raw in (("x_train", "x_test"), ("x_test", "x_train")):
        is_scaled = both[scaled].min() >= 0 and 0.5 < both[scaled].max() <= 1
        require(
            not (is_scaled and both[raw].max() == 255),
            f"{scaled} runs from 0 to 1 but {raw} up to 255; scale both in the same way",
        )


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
    if _has_columns(labels):
        require(
            np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all(),
            f"{key} has shape {labels.shape} but is not one-hot; each sample needs exactly one class",
        )
        return labels.argmax(axis=1)
    labels = _ids(key, labels)
    require(
        labels.dtype.kind == "U" or IGNORE_INDEX not in labels,
        f"{key} holds {IGNORE_INDEX}, which PyTorch ignores and fedsim would take for a class; "
        "drop those samples",
    )
    return labels


def _has_columns(labels: np.ndarray) -> bool:
    return labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf"


def _ids(key: str, values: np.ndarray) -> np.ndarray:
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


def _distinct(pieces: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The values in order, and each item's place among them. Numbers saved as text sort as numbers."""
    known, codes = np.unique(np.concatenate(pieces), return_inverse=True)
    if known.dtype.kind != "U" or not np.strings.isdecimal(known).all():
        return known, codes
    order = np.array(sorted(range(len(known)), key=lambda index: int(known[index])))
    return known[order], np.argsort(order)[codes]


def _classes(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both sets' labels, numbered from 0, and the label that each number stands for."""
    if _has_columns(train) and _has_columns(test):
        require(
            train.shape[1] == test.shape[1],
            f"y_train has {train.shape[1]} one-hot columns but y_test has {test.shape[1]}; "
            "encode the labels before splitting them",
        )
    known, codes = _distinct([_labels("y_train", train), _labels("y_test", test)])
    train, test = np.split(codes.astype(np.int64), [len(train)])
    trained = np.bincount(train, minlength=len(known)) > 0
    tested = np.bincount(test, minlength=len(known)) > 0
    require(
        trained.sum() > 1, f"every training sample has the label {known[train[0]]}; two classes are needed"
    )
    require(
        known[:3].tolist() != [-1, 0, 1] or tested[0],
        "only y_train has the label -1, which usually marks samples without a label; drop them, or give "
        "their class another number",
    )
    if not trained.all():
        unseen = ~trained[test]
        problem = (
            f"{unseen.sum()} of {len(test)} test samples have a label that no training sample has, "
            f"such as {known[~trained][0].item()!r}"
        )
        # Quantities, such as prices, may be whole numbers too.
        if known.dtype.kind == "i" and 2 * trained.sum() > len(train):
            advice = "labels must be classes, not quantities"
        else:
            advice = "label both sets in the same way"
        require(unseen.mean() <= MAX_UNSEEN and not _are_shifted(trained, tested), f"{problem}; {advice}")
        note(f"Note: {problem}.")
    if tested.sum() == 1:
        note(f"Note: every test sample has the label {known[test[0]]}.")
    return train, test, known


def _are_shifted(trained: np.ndarray, tested: np.ndarray) -> bool:
    """Whether one set counts from 0 and the other from 1, which among many classes leaves few unseen."""
    if trained.sum() != tested.sum():
        return False
    return bool((trained[1:] == tested[:-1]).all() or (trained[:-1] == tested[1:]).all())
