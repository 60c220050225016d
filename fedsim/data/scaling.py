"""Standardising regression targets and a table's numbers, by the training samples alone."""

from dataclasses import replace

import numpy as np

from fedsim.data import store
from fedsim.data.dataset import Dataset
from fedsim.data.pieces import Lazy, Rows, pieces


def standardise(dataset: Dataset, numbers: tuple[int, ...], scale: bool) -> Dataset:
    """Rewrite a user's data in place, as float32. Without `scale`, gaps are 0 and other values stay."""
    preprocessing = dict(dataset.preprocessing)
    if numbers:
        mean, std = _rewrite(dataset, "inputs", list(numbers), scale)
        preprocessing |= {"standardised_columns": list(numbers), "input_mean": mean, "input_std": std}
    if dataset.task == "regression":
        mean, std = _rewrite(dataset, "labels", list(range(dataset.outputs)), scale)
        preprocessing |= {"target_mean": mean, "target_std": std}
        dataset = replace(dataset, target_mean=tuple(mean), target_std=tuple(std))
    return replace(dataset, preprocessing=preprocessing)


def _rewrite(
    dataset: Dataset, array: str, columns: list[int], scale: bool
) -> tuple[list[float], list[float]]:
    mean = np.zeros(len(columns))
    std = np.ones(len(columns))
    if scale:
        mean, std = _moments(Lazy(dataset.train.mapped(array), lambda piece: piece[:, columns]))

    def standardised(piece: np.ndarray) -> np.ndarray:
        piece = piece.astype(np.float64)
        piece[:, columns] = np.nan_to_num((piece[:, columns] - mean) / std)
        return piece.astype(np.float32)

    for split in (dataset.train, dataset.test, dataset.val):
        if split is not None:
            store.write_array(split.file(array), Lazy(split.mapped(array), standardised))
    return mean.tolist(), std.tolist()


def _moments(values: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and deviation, without its gaps. A constant column is left unscaled."""
    counts = np.maximum(1, sum((~np.isnan(piece)).sum(axis=0) for piece in pieces(values)))
    mean = sum(np.nansum(piece, axis=0, dtype=np.float64) for piece in pieces(values)) / counts
    std = np.sqrt(sum(np.nansum((piece - mean) ** 2, axis=0) for piece in pieces(values)) / counts)
    # Rounding in the mean gives a constant column a tiny deviation.
    return mean, np.where(std > 1e-12 * np.abs(mean), std, 1.0)
