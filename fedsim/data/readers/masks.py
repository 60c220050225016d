"""Segmentation masks: a class for each pixel."""

import numpy as np

from fedsim.data.dataset import IGNORED
from fedsim.data.pieces import Lazy, Rows, pieces
from fedsim.data.readers.arrays import note
from fedsim.errors import require

VOID = 255
"""Marks the pixels without a class in PASCAL VOC, Cityscapes and many others."""
MOST_CLASSES = 200
COLOUR = 1 << 24
"""Is added to 0xRRGGBB, where a mask's pixel is a colour."""


def fit(images: Rows, masks: Rows) -> bool:
    """Whether there is one value for each pixel of the images."""
    if images.ndim < 3 or masks.ndim < 3:
        return False
    size = _flat(masks[:1]).shape[1:]
    return len(size) == 2 and size in (images.shape[-2:], images.shape[1:3])


def number(both: list[Rows]) -> tuple[list[Rows], list[int]]:
    """The training and test masks with classes from 0, and the value that each class stands for."""
    trained = _values("y_train", both[0])
    tested = _values("y_test", both[1])
    found = np.union1d(trained, tested)
    known = found[found >= 0]
    if _has_void(known):
        note(f"Note: pixels with the value {VOID} in their mask have no class, and are ignored.")
        known = known[:-1]
    require(np.isin(known, trained).sum() > 1, "the training masks have fewer than two classes")
    unseen = np.setdiff1d(known, trained)
    if len(unseen):
        require(
            2 * len(unseen) < np.isin(known, tested).sum(),
            f"the test masks hold {unseen[0]}, which no training mask does; code both sets in the same way",
        )
        note(f"Note: the test masks hold {unseen[0]}, which no training mask does.")
    classes = np.where(np.isin(found, known), np.searchsorted(known, found), IGNORED).astype(np.int16)
    return [
        Lazy(each, lambda piece: classes[np.searchsorted(found, _flat(piece))]) for each in both
    ], known.tolist()


def name_of(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def present(masks: np.ndarray, classes: int) -> np.ndarray:
    """Which classes each flattened mask has, as [mask, class]."""
    has = np.zeros((len(masks), classes + 1), bool)
    np.put_along_axis(has, np.where(masks == IGNORED, classes, masks), True, axis=1)
    return has[:, :classes]


def _flat(masks: np.ndarray) -> np.ndarray:
    """Without an axis for their one channel."""
    if masks.ndim == 4 and masks.shape[1] == 1:
        return masks[:, 0]
    return masks[..., 0] if masks.ndim == 4 and masks.shape[3] == 1 else masks


def _values(key: str, masks: Rows) -> np.ndarray:
    found = np.array([], np.int64)
    for piece in pieces(masks):
        values = np.unique(piece).astype(np.float64)
        broken = ~np.isfinite(values) | (values != np.round(values))
        require(
            not broken.any(),
            f"{key} holds {values[broken.argmax()]:.4g}, but a mask holds classes. ToTensor divides them by "
            "255, and resizing blends them unless it takes the nearest pixel",
        )
        found = np.union1d(found, values.astype(np.int64))
        require(
            len(found) <= MOST_CLASSES,
            f"{key} holds more than {MOST_CLASSES} different values, but a mask holds classes. "
            "Resizing blends them unless it takes the nearest pixel",
        )
    return found


def _has_void(known: np.ndarray) -> bool:
    """Evenly spaced values, such as 0 and 255 or 0, 128 and 255, are shades of grey, and all classes."""
    return len(known) > 2 and known[-1] == VOID and np.ptp(np.diff(known)) > 2
