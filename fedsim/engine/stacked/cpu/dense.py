"""The backward pass of a wide dense layer at a small batch, behind a ReLU or dropout."""

import numpy as np
import torch
from torch import Tensor

from fedsim.engine.stacked.cpu.listed import GROUP, PIECE, SIDE_BY_SIDE, add_listed
from fedsim.engine.stacked.cpu.loops import Array, loop

_SPAN = GROUP * PIECE
_BLOCK = 40 * _SPAN
"""So many columns of a small batch stay in the cache."""


def pays(left: Tensor) -> bool:
    """At about half full, this costs as much as the library's product."""
    return int(torch.count_nonzero(left)) < 0.4 * left.numel()


def add_product(target: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`target.baddbmm_(left, right)`, without the zeros of `left`."""
    for into, factors, rows in zip(target, left.contiguous(), right, strict=True):
        _add_rows(-(-into.shape[1] // _SPAN), into, factors, rows.contiguous(), into.shape[1])
    return target


@loop
def _add_rows(low: int, high: int, target: Array, left: Array, right: Array, width: int) -> None:
    count = len(target) // width
    depth = len(right) // width
    offsets = np.empty(len(left), np.int64)
    factors = np.empty(len(left), np.float32)
    ends = np.zeros(count + 1, np.int64)
    for row in range(count):
        end = ends[row]
        for other in range(depth):
            offsets[end] = other * width
            factors[end] = left[row * depth + other]
            # A zero is overwritten by the next entry, since a branch here could not be predicted.
            end += factors[end] != 0
        ends[row + 1] = end
    for block in range(low * _SPAN, high * _SPAN, _BLOCK):
        for row in range(count):
            start = ends[row]
            end = ends[row + 1]
            if start == end:
                continue
            for column in range(block, min(block + _BLOCK, high * _SPAN), _SPAN):
                at = row * width + column
                if column + _SPAN <= width:
                    add_listed(
                        target, at, SIDE_BY_SIDE, right, column, SIDE_BY_SIDE, offsets, factors, start, end
                    )
                    continue
                for entry in range(start, end):
                    for rest in range(width - column):
                        target[np.uint64(at + rest)] += (
                            factors[entry] * right[np.uint64(offsets[entry] + column + rest)]
                        )
