"""Numbering the classes of a training and a test set alike."""

import numpy as np

from fedsim.data.dataset import IGNORED
from fedsim.data.readers.arrays import distinct, flat_ids, note
from fedsim.errors import require

# A rare class can miss the training set by chance. Beyond this share, the two sets are coded differently.
MAX_UNSEEN = 0.05


def number_classes(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both sets' labels, numbered from 0, and the label that each number stands for."""
    if _has_columns(train) and _has_columns(test):
        require(
            train.shape[1] == test.shape[1],
            f"y_train has {train.shape[1]} one-hot columns but y_test has {test.shape[1]}; "
            "encode the labels before splitting them",
        )
    known, codes = distinct([_labels("y_train", train), _labels("y_test", test)])
    train, test = np.split(codes.astype(np.int64), [len(train)])
    trained = np.bincount(train, minlength=len(known)) > 0
    tested = np.bincount(test, minlength=len(known)) > 0
    if trained.sum() == 1:
        # That is refused later, unless these samples are only scored.
        return train, test, known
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
            advice = "labels must be classes, not quantities, unless you give --task regression"
        else:
            advice = "label both sets in the same way"
        require(unseen.mean() <= MAX_UNSEEN and not _are_shifted(trained, tested), f"{problem}; {advice}")
        note(f"Note: {problem}.")
    if tested.sum() == 1:
        note(f"Note: every test sample has the label {known[test[0]]}.")
    return train, test, known


def _labels(key: str, labels: np.ndarray) -> np.ndarray:
    if _has_columns(labels):
        require(
            np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all(),
            f"{key} has shape {labels.shape} but is not one-hot; each sample needs exactly one class, "
            "unless you give --task multilabel",
        )
        return labels.argmax(axis=1)
    labels = flat_ids(key, labels)
    require(
        labels.dtype.kind == "U" or IGNORED not in labels,
        f"{key} holds {IGNORED}, which PyTorch ignores and fedsim would take for a class; drop those samples",
    )
    return labels


def _has_columns(labels: np.ndarray) -> bool:
    return labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf"


def _are_shifted(trained: np.ndarray, tested: np.ndarray) -> bool:
    """Whether one set counts from 0 and the other from 1, which among many classes leaves few unseen."""
    if trained.sum() != tested.sum():
        return False
    return bool((trained[1:] == tested[:-1]).all() or (trained[:-1] == tested[1:]).all())
