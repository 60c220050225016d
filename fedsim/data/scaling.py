"""Standardising regression targets and a table's numbers, by the training samples alone."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedsim.data import store
from fedsim.data.dataset import Dataset
from fedsim.data.pieces import Lazy, Rows, pieces
from fedsim.data.settings import DataSettings

Moments = tuple[list[float], list[float]]
"""Each column's mean and standard deviation."""


def standardise(dataset: Dataset, numbers: tuple[int, ...], settings: DataSettings) -> Dataset:
    """Rewrite a user's data in place, as float32. Under --no-normalize, gaps are 0 and other values stay."""
    preprocessing = dict(dataset.preprocessing)
    earlier = settings.earlier
    if numbers:
        given = (earlier["input_mean"], earlier["input_std"]) if earlier else None
        mean, std = _rewrite(dataset, "inputs", list(numbers), settings.normalize, given)
        preprocessing |= {"standardised_columns": list(numbers), "input_mean": mean, "input_std": std}
    if dataset.task == "regression":
        given = (earlier["target_mean"], earlier["target_std"]) if _keeps_targets(dataset, settings) else None
        mean, std = _rewrite(dataset, "labels", list(range(dataset.outputs)), settings.normalize, given)
        preprocessing |= {"target_mean": mean, "target_std": std}
        dataset = replace(dataset, target_mean=tuple(mean), target_std=tuple(std))
    return replace(dataset, preprocessing=preprocessing)


def standardised(
    rows: np.ndarray, columns: list[int], mean: Sequence[float], std: Sequence[float]
) -> np.ndarray:
    rows = rows.astype(np.float64)
    rows[:, columns] = np.nan_to_num((rows[:, columns] - mean) / std)
    return rows.astype(np.float32)


def _keeps_targets(dataset: Dataset, settings: DataSettings) -> bool:
    """Whether a trained model predicts these same quantities, and so has units for them."""
    earlier = settings.earlier
    if len(earlier.get("target_mean", ())) != dataset.outputs:
        return False
    return settings.scores_all or earlier.get("label_columns") == dataset.preprocessing.get("label_columns")


def _rewrite(dataset: Dataset, array: str, columns: list[int], scale: bool, given: Moments | None) -> Moments:
    if given:
        mean, std = given
    elif scale:
        mean, std = _moments(Lazy(dataset.train.mapped(array), lambda piece: piece[:, columns]))
    else:
        mean, std = [0.0] * len(columns), [1.0] * len(columns)
    for split in (dataset.train, dataset.test, dataset.val):
        if split is not None:
            rows = Lazy(split.mapped(array), lambda piece: standardised(piece, columns, mean, std))
            store.write_array(split.file(array), rows)
    return mean, std


def _moments(values: Rows) -> Moments:
    """Each column's mean and deviation, without its gaps. A constant column is left unscaled."""
    counts = np.maximum(1, sum((~np.isnan(piece)).sum(axis=0) for piece in pieces(values)))
    mean = sum(np.nansum(piece, axis=0, dtype=np.float64) for piece in pieces(values)) / counts
    std = np.sqrt(sum(np.nansum((piece - mean) ** 2, axis=0) for piece in pieces(values)) / counts)
    # Rounding in the mean gives a constant column a tiny deviation.
    return mean.tolist(), np.where(std > 1e-12 * np.abs(mean), std, 1.0).tolist()
