"""Checking the inputs of any source, and telling pixels from token ids and measurements."""

import numpy as np

from fedsim.data.pieces import Lazy, Rows, extremes
from fedsim.data.readers.arrays import as_type, channels_last, finite, note
from fedsim.errors import require


def tidy_inputs(train: Rows, test: Rows) -> list[Rows]:
    """Both sets' inputs as uint8 images with channels first, as int64 or as float32."""
    both = {"x_train": train, "x_test": test}
    for key, array in both.items():
        require(array.dtype.kind in "biuf", f"{key} holds {array.dtype.name}; inputs must be real numbers")
    require(
        train.shape[1:] == test.shape[1:],
        f"a sample has shape {train.shape[1:]} in x_train but {test.shape[1:]} in x_test; make them alike",
    )
    are_pixels = [_are_pixels(array) for array in both.values()]
    if all(are_pixels):
        return [Lazy(array, _channels_first) for array in both.values()]
    whole = train.dtype.kind in "iu" and test.dtype.kind in "iu"
    require(
        train.dtype == test.dtype or not any(are_pixels),
        f"x_train is {train.dtype.name} but x_test is {test.dtype.name}, so only one would be scaled as "
        "images; save both as uint8 from 0 to 255, or both as floats",
    )
    ranges = {key: extremes(array) for key, array in both.items()}
    _check_scales(ranges)
    if whole and not _has_channels(train):
        if train.dtype == np.uint8 and ranges["x_train"][1] == 255:
            note(
                "Note: the uint8 inputs have no height and width, so they are used as whole numbers. "
                "If they are flattened images, reshape them to have them scaled."
            )
        converted = [as_type(array, np.int64) for array in both.values()]
    else:
        converted = [finite(key, array) for key, array in both.items()]
    return [Lazy(array, lambda piece: piece[:, None]) if array.ndim == 1 else array for array in converted]


def _check_scales(ranges: dict[str, tuple[float, float]]) -> None:
    """Refuse the common slip of dividing the pixels of only one set by 255."""
    for scaled, raw in (("x_train", "x_test"), ("x_test", "x_train")):
        lowest, highest = ranges[scaled]
        require(
            not (lowest >= 0 and 0.5 < highest <= 1 and ranges[raw][1] == 255),
            f"{scaled} runs from 0 to 1 but {raw} up to 255; scale both in the same way",
        )


def _are_pixels(array: Rows) -> bool:
    if array.dtype == np.uint8:
        return array.ndim in (3, 4)
    if array.dtype.kind not in "iu" or not _has_channels(array):
        return False
    # Pixels that passed through a list or a CSV file arrive as wider integers.
    lowest, highest = extremes(array)
    return lowest >= 0 and highest <= 255


def _has_channels(array: Rows) -> bool:
    return array.ndim == 4 and min(array.shape[1], array.shape[3]) in (1, 3)


def _channels_first(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        images = images[:, None]
    elif channels_last(images.shape[1:]):
        images = images.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(images, np.uint8)
