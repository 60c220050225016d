"""Working through arrays a piece at a time, so that memory does not grow with the data."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

PIECE_VALUES = 1 << 20


class Lazy:
    """Stands for `convert(source)`, but works out only the rows that are asked for."""

    def __init__(self, source: "Rows", convert: Callable[[np.ndarray], np.ndarray]) -> None:
        self._source = source
        self._convert = convert
        first = convert(source[:1])
        self.dtype = first.dtype
        self.shape = (len(source), *first.shape[1:])
        self.ndim = first.ndim
        self.size = math.prod(self.shape)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self._convert(self._source[rows])


Rows = np.ndarray | Lazy
"""An array with a row for each sample: in memory, mapped from a file, or worked out on demand."""


def take(array: Rows, rows: np.ndarray) -> Lazy:
    return Lazy(rows, array.__getitem__)


def pieces(array: Rows) -> Iterator[np.ndarray]:
    step = max(1, PIECE_VALUES // max(1, math.prod(array.shape[1:])))
    for start in range(0, len(array), step):
        yield np.asarray(array[start : start + step])


def per_row(array: Rows, summarise: Callable[[np.ndarray], Any]) -> np.ndarray:
    """One value for each row. `summarise` gets pieces as [row, value]."""
    return np.concatenate([summarise(piece.reshape(len(piece), -1)) for piece in pieces(array)])


def extremes(array: Rows) -> tuple[Any, Any]:
    """The lowest and the highest value."""
    each = np.array([(piece.min(), piece.max()) for piece in pieces(array)])
    return each.min().item(), each.max().item()
