"""Telling the task from the targets, and bringing them into that task's form."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fedsim.data.dataset import IGNORED
from fedsim.data.pieces import Lazy, Rows, extremes, per_row
from fedsim.data.readers import groups, masks
from fedsim.data.readers.arrays import Arrays, Samples, as_type, finite, note
from fedsim.data.readers.classes import number_classes
from fedsim.data.settings import CUSTOM
from fedsim.errors import require

# So few values may be grades or ratings, or classes with a slip among them.
_FEW_VALUES = 20
_KEYS = ("y_train", "y_test")


def prepare(train: Samples, test: Samples, task: str | None) -> Arrays:
    """The data set, from samples whose other fields are tidy. Without a task, the targets decide it."""
    if train.labels is None or test.labels is None:
        require(train.labels is test.labels, "only one of the training and test sets has targets")
        require(
            task in ("language", CUSTOM),
            "there are no targets; give y_train and y_test, or --task language if the inputs are token ids",
        )
        if task == CUSTOM:
            return _grouped(
                train, test, [None, None], groups.all_alike([train.inputs, test.inputs]), CUSTOM, 1
            )
        return _language(train, test, [train.inputs, test.inputs])
    both = [train.labels, test.labels]
    is_inferred = task is None
    task = task or _infer(train.inputs, train.labels)
    if task == "classification" or (task == CUSTOM and _are_classes(both)):
        arrays = _classification(train, test, both)
        values = arrays.label_values or []
        if is_inferred and len(values) > _FEW_VALUES and values[-1] > len(values):
            note(
                f"Note: the labels from {values[0]} to {values[-1]} are taken for {len(values):,} classes. "
                "If they are quantities, give --task regression."
            )
        return arrays
    for key, labels in zip(_KEYS, both, strict=True):
        require(labels.dtype.kind in "biuf", f"{key} holds text, and --task {task} needs numbers")
    require(
        both[0].shape[1:] == both[1].shape[1:],
        f"a target has shape {both[0].shape[1:]} in y_train but {both[1].shape[1:]} in y_test",
    )
    rules = {
        "multilabel": _multilabel,
        "regression": _regression,
        "language": _language,
        "segmentation": _segmentation,
        CUSTOM: _as_given,
    }
    return rules[task](train, test, both)


def _infer(inputs: Rows, train: Rows) -> str:
    if train.dtype.kind not in "biuf":
        return "classification"
    if train.size == len(train):
        return _infer_from_values(np.asarray(train[:]).reshape(-1))
    if train.ndim > 2:
        require(
            masks.fit(inputs, train),
            f"cannot tell the task from y_train, of shape {train.shape}. A segmentation mask has its "
            "image's height and width; for other targets, write a task and give --task file.py:Class",
        )
        return "segmentation"
    if _every_row(train, _are_flags):
        one_hot = _every_row(train, lambda piece: piece.sum(axis=1) == 1)
        return "classification" if one_hot else "multilabel"
    if _are_tokens(inputs) and train.shape == inputs.shape and _offset(inputs, train) is not None:
        return "language"
    finite("y_train", train)
    require(
        not _every_row(train, _are_whole),
        f"cannot tell the task from y_train, which has {train.shape[1]} whole numbers for each sample. "
        "If they are quantities, give --task regression; else write a task, and give --task file.py:Class",
    )
    require(
        not _every_row(train, lambda piece: (piece >= 0).all(axis=1) & np.isclose(piece.sum(axis=1), 1)),
        "cannot tell the task from y_train, whose rows add up to 1. If they are soft labels, give each "
        "sample one class or write a task; if they are quantities, give --task regression",
    )
    return "regression"


def _infer_from_values(values: np.ndarray) -> str:
    if values.dtype.kind != "f" or not np.isfinite(values).all():
        return "classification"
    broken = values != np.round(values)
    if not broken.any():
        return "classification"
    count = len(np.unique(values))
    require(
        count > min(_FEW_VALUES, len(values) // 2),
        f"y_train holds {values[broken.argmax()]} at sample {broken.argmax()}, but only {count} different "
        "values. If they are quantities, give --task regression; classes are whole numbers or text",
    )
    return "regression"


def _classification(train: Samples, test: Samples, both: list[Rows]) -> Arrays:
    for key, labels in zip(_KEYS, both, strict=True):
        require(
            labels.ndim < 3 or labels.size == len(labels),
            f"{key} has shape {labels.shape}; it needs one value per sample, or --task segmentation",
        )
    train_labels, test_labels, known = number_classes(np.asarray(both[0][:]), np.asarray(both[1][:]))
    return Arrays(
        replace(train, labels=train_labels),
        replace(test, labels=test_labels),
        class_names=[str(label) for label in known],
        label_values=known.tolist() if known.dtype.kind == "i" else None,
    )


def _multilabel(train: Samples, test: Samples, both: list[Rows]) -> Arrays:
    for key, labels in zip(_KEYS, both, strict=True):
        require(
            labels.ndim <= 2, f"{key} has shape {labels.shape}; --task multilabel needs [samples, labels]"
        )
        good = per_row(labels, _are_flags)
        require(good.all(), f"{key} holds other values than 0 and 1, first in sample {good.argmin()}")
    flags = [Lazy(each, lambda piece: _rows(piece).astype(np.float32)) for each in both]
    names = [str(label) for label in range(flags[0].shape[1])]
    grouping = groups.by_rarest([*flags], names, lambda piece: piece > 0)
    return replace(_grouped(train, test, [*flags], grouping, "multilabel", len(names)), class_names=names)


def _regression(train: Samples, test: Samples, both: list[Rows]) -> Arrays:
    require(
        both[0].ndim <= 2,
        f"y_train has shape {both[0].shape}; --task regression needs [samples] or [samples, targets]",
    )
    # They keep their precision until they are standardised.
    values: list[Rows] = [
        Lazy(finite(key, each, np.float64), _rows) for key, each in zip(_KEYS, both, strict=True)
    ]
    return _grouped(train, test, [*values], groups.by_size(values), "regression", values[0].shape[1])


def _language(train: Samples, test: Samples, both: list[Rows]) -> Arrays:
    require(
        _are_tokens(train.inputs) and train.inputs.shape[1] > 1,
        "--task language needs text, or token ids as whole numbers of shape [samples, context]",
    )
    nexts: list[Rows] = []
    highest = 0
    for name, samples, labels in zip(("train", "test"), (train, test), both, strict=True):
        require(
            labels.shape == samples.inputs.shape and labels.dtype.kind in "iu",
            f"for --task language, y_{name} holds the next token at each place of x_{name}; or leave it out",
        )
        lowest_input, highest_input = extremes(samples.inputs)
        require(lowest_input >= 0, f"x_{name} holds {lowest_input}, which is no token id")
        require(
            _every_row(labels, lambda piece: ((piece >= 0) | (piece == IGNORED)).all(axis=1)),
            f"y_{name} holds a negative token id; mark the places without a target with {IGNORED}",
        )
        highest = max(highest, highest_input, extremes(labels)[1])
        nexts.append(_next_tokens(samples, as_type(labels, np.int64)))
    grouping = groups.all_alike(nexts)
    return replace(_grouped(train, test, [*nexts], grouping, "language", highest + 1), vocabulary=highest + 1)


def _next_tokens(samples: Samples, labels: Rows) -> Rows:
    """Hugging Face's labels are a copy of the inputs, which a model could pass straight through."""
    if _offset(samples.inputs, labels) != 0:
        return labels
    mask = samples.extras.get("attention_mask")

    def shifted(rows: np.ndarray) -> np.ndarray:
        tokens = labels[rows] if mask is None else np.where(mask[rows], labels[rows], IGNORED)
        return np.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)

    return Lazy(np.arange(len(labels)), shifted)


def _offset(inputs: Rows, labels: Rows) -> int | None:
    """0 if the targets are the inputs, 1 if they are the next tokens, and None if they are neither."""
    given = np.asarray(inputs[:1000])
    wanted = np.asarray(labels[:1000])
    for offset in (0, 1):
        compared = wanted[:, : wanted.shape[1] - offset]
        counts = compared != IGNORED
        if counts.any() and (compared == given[:, offset:])[counts].all():
            return offset
    return None


def _segmentation(train: Samples, test: Samples, both: list[Rows]) -> Arrays:
    require(
        masks.fit(train.inputs, both[0]),
        f"y_train has shape {both[0].shape} and x_train {train.inputs.shape}; --task segmentation needs a "
        "mask of each image's height and width",
    )
    numbered, values = masks.number(both)
    names = [masks.name_of(value) for value in values]
    grouping = groups.by_rarest(numbered, names, lambda piece: masks.present(piece, len(names)))
    arrays = _grouped(train, test, [*numbered], grouping, "segmentation", len(names))
    return replace(arrays, class_names=names)


def _as_given(train: Samples, test: Samples, both: list[Rows]) -> Arrays:
    """Only the task knows what its targets mean, so no value changes."""
    are_floats = any(each.dtype.kind == "f" for each in both)
    values: list[Rows] = [
        finite(key, each) if are_floats else as_type(each, np.int64)
        for key, each in zip(_KEYS, both, strict=True)
    ]
    grouping = groups.by_size(values) if values[0].ndim <= 2 else groups.all_alike(values)
    return _grouped(train, test, [*values], grouping, CUSTOM, values[0].shape[1] if values[0].ndim > 1 else 1)


def _grouped(
    train: Samples,
    test: Samples,
    labels: list[Rows | None],
    grouping: groups.Grouping,
    task: str,
    outputs: int,
) -> Arrays:
    found, names = grouping
    return Arrays(
        replace(train, labels=labels[0], groups=found[0]),
        replace(test, labels=labels[1], groups=found[1]),
        class_names=[],
        task=task,
        outputs=outputs,
        group_names=names,
    )


def _are_classes(both: list[Rows]) -> bool:
    """Whether the targets are text, or count from 0 so that numbering them as classes changes nothing."""
    if both[0].dtype.kind in "SU":
        return True
    if any(each.ndim > 1 or each.dtype.kind not in "biu" for each in both):
        return False
    known = np.unique(both[0][:])
    count_from_zero = len(known) > 1 and known[0] == 0 and known[-1] == len(known) - 1
    return bool(count_from_zero and np.isin(both[1][:], known).all())


def _are_tokens(inputs: Rows) -> bool:
    return inputs.ndim == 2 and inputs.dtype.kind == "i"


def _are_flags(piece: np.ndarray) -> np.ndarray:
    return ((piece == 0) | (piece == 1)).all(axis=1)


def _are_whole(piece: np.ndarray) -> np.ndarray:
    return (piece == np.round(piece)).all(axis=1)


def _every_row(array: Rows, test: Callable[[np.ndarray], np.ndarray]) -> bool:
    return bool(per_row(array, test).all())


def _rows(piece: np.ndarray) -> np.ndarray:
    return piece.reshape(len(piece), -1)
