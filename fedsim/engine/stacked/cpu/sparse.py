"""The backward pass of a convolution whose output was max-pooled 2 x 2.

Only one place in four gets a gradient, and after a ReLU or dropout about one in ten. These loops list
those places and visit no other. A window of the input is read as pieces of 16 numbers, five at a time.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.engine.stacked.cpu.images import Frame, corners
from fedsim.engine.stacked.cpu.listed import GROUP, PIECE, SIDE_BY_SIDE, add_listed, group_of
from fedsim.engine.stacked.cpu.loops import Array, loop

_BAND = 50
"""So many blocks of an image are worked on together, which keeps them in the nearest cache."""


def kernel_gradient(flat: Tensor, frame: Frame, grad: Tensor, places: Tensor, shape: torch.Size) -> Tensor:
    """`grad` and `places` are [client, batch, down, across, channel], with any number of spare channels."""
    clients, outputs, inputs, height, width = shape
    pieces, run = _pieces(frame, height, width)
    total = flat.new_zeros(clients, outputs, len(pieces) * PIECE)
    _add_windows(outputs, total, flat, grad, places, *_geometry(frame, grad), pieces, outputs)
    rows = total[..., : height * run].unflatten(2, (height, run))[..., : width * inputs]
    return rows.unflatten(3, (width, inputs)).permute(0, 1, 4, 2, 3)


def image_gradient(kernel: Tensor, frame: Frame, grad: Tensor, places: Tensor) -> Tensor:
    """In frames."""
    clients, outputs, inputs, height, width = kernel.shape
    pieces, run = _pieces(frame, height, width)
    rows = F.pad(kernel.permute(0, 1, 3, 4, 2).flatten(3), (0, run - width * inputs)).flatten(2)
    rows = F.pad(rows, (0, len(pieces) * PIECE - height * run))
    # What one group of pieces needs of all channels lies together, and stays in the nearest cache.
    rows = rows.unflatten(2, (-1, GROUP * PIECE)).transpose(1, 2).contiguous()
    total = frame.zeros(*grad.shape[:2])
    _add_kernels(clients * grad.shape[1], total, rows, grad, places, *_geometry(frame, grad), pieces, outputs)
    return total


@lru_cache(maxsize=256)
def _pieces(frame: Frame, height: int, width: int) -> tuple[np.ndarray, int]:
    """Where a window's pieces lie, in whole groups, and how many numbers those of one row cover."""
    in_row = np.arange(0, width * frame.channels, PIECE)
    pieces = (frame.row * np.arange(height)[:, None] + in_row).ravel()
    return np.pad(pieces, (0, -len(pieces) % GROUP)), len(in_row) * PIECE


def _geometry(frame: Frame, grad: Tensor) -> tuple[np.ndarray, np.ndarray, int, int, int]:
    _, batch, down, across, channels = grad.shape
    return corners(frame, down, across, 2), corners(frame, 2, 2, 1), frame.size, batch, channels


@loop
def _add_windows(
    low: int,
    high: int,
    total: Array,
    images: Array,
    grad: Array,
    places: Array,
    blocks: Array,
    shifts: Array,
    size: int,
    batch: int,
    channels: int,
    pieces: Array,
    outputs: int,
) -> None:
    offsets = np.empty(_BAND, np.int64)
    factors = np.empty(_BAND, np.float32)
    for image in range(len(images) // size):
        for band in range(0, len(blocks), _BAND):
            for channel in range(low, high):
                count = np.uint64(0)
                for block in range(band, min(band + _BAND, len(blocks))):
                    at = np.uint64((image * len(blocks) + block) * channels + channel)
                    # Written before it is known to count, since a branch here could not be predicted.
                    offset = blocks[np.uint64(block)] + shifts[np.uint8(places[at])]
                    offsets[count] = offset
                    factors[count] = grad[at]
                    count += np.uint64(grad[at] != 0)
                if count == 0:
                    continue
                for first in range(0, len(pieces), GROUP):
                    row = ((image // batch * outputs + channel) * len(pieces) + first) * PIECE
                    window = group_of(pieces, first)
                    add_listed(
                        total, row, SIDE_BY_SIDE, images, image * size, window, offsets, factors, 0, count
                    )


@loop
def _add_kernels(
    low: int,
    high: int,
    total: Array,
    kernels: Array,
    grad: Array,
    places: Array,
    blocks: Array,
    shifts: Array,
    size: int,
    batch: int,
    channels: int,
    pieces: Array,
    outputs: int,
) -> None:
    # A list for each place of a block, of the channels that have their maximum there.
    # At an odd distance, the lists do not push each other out of the cache.
    room = outputs | 1
    ends = np.empty(4 * _BAND, np.int64)
    offsets = np.empty(len(ends) * room, np.int64)
    factors = np.empty(len(ends) * room, np.float32)
    for image in range(low, high):
        for band in range(0, len(blocks), _BAND):
            lists = 4 * min(len(blocks) - band, _BAND)
            for place in range(lists):
                ends[place] = place * room
            for channel in range(outputs):
                for block in range(lists // 4):
                    at = np.uint64((image * len(blocks) + band + block) * channels + channel)
                    chosen = np.uint64(4 * block + np.uint8(places[at]))
                    end = np.uint64(ends[chosen])
                    offsets[end] = channel * GROUP * PIECE
                    factors[end] = grad[at]
                    ends[chosen] += grad[at] != 0
            for first in range(0, len(pieces), GROUP):
                rows = (image // batch * len(pieces) + first) * outputs * PIECE
                window = group_of(pieces, first)
                for place in range(lists):
                    corner = image * size + blocks[band + place // 4] + shifts[place % 4]
                    start = place * room
                    end = ends[place]
                    add_listed(
                        total, corner, window, kernels, rows, SIDE_BY_SIDE, offsets, factors, start, end
                    )
