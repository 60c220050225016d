"""The forward pass of a convolution of few channels, joined to its 2 x 2 max-pool.

A vector holds output channels. Where they would fill only half of it, it holds those of two neighbouring
pixels, which read one window that is a column wider, each with zeros for the column that is not its own.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.engine.stacked.cpu.images import output_size
from fedsim.engine.stacked.cpu.lanes import REGISTER, Vector, filled, if_larger, load, store, store_first
from fedsim.engine.stacked.cpu.loops import Array, loop, part

LANES = 8
"""So many channels are pooled at a time."""
_WINDOWS = 8
"""So many sums keep the multipliers busy, and fit the registers."""


def maxima(images: Tensor, kernel: Tensor, bias: Tensor | None, padding: tuple[int, int]) -> Tensor:
    """[client, batch, out, down, across], for a pass without a gradient. It reads images where they are."""
    height, width = output_size(images, kernel, padding)
    values = kernel.new_empty(*images.shape[:2], height // 2, width // 2, kernel.shape[1])
    if any(padding):
        images = F.pad(images, (padding[1], padding[1], padding[0], padding[0]))
    convolve(images, kernel, bias, values, values.new_empty(0))
    return values.movedim(4, 2)


def convolve(images: Tensor, kernel: Tensor, bias: Tensor | None, values: Tensor, places: Tensor) -> None:
    """Fill the [client, batch, down, across, out] `values`, and `places` unless that is empty.

    `images` are [client, batch, in, height, width], with their padding, and in any memory order.
    `places` has spare channels to fill its last vector.
    """
    clients, batch, down, across, outputs = values.shape
    span = REGISTER if (outputs + -outputs % LANES) % REGISTER == 0 else LANES
    pixels = REGISTER // span
    zeros = kernel.new_zeros(clients, outputs)
    weights = torch.cat([kernel.movedim(2, 4).flatten(1), zeros if bias is None else bias, zeros], 1)
    taps = weights.index_select(1, _tap_order(kernel.shape[1:], span))

    strides = images.stride()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(images.shape, strides, strict=True))
    memory = images.as_strided((extent,), (1,))
    window = _window(kernel.shape[2:], strides[2:], pixels)
    starts = _starts(down, across, strides[3:], pixels)
    sizes = batch, *strides[:2], down * across, outputs, span
    _convolve(clients * batch, values, places, memory, taps, starts, window, sizes)


@lru_cache(maxsize=256)
def _tap_order(shape: torch.Size, span: int) -> Tensor:
    """Where the loop's numbers lie in a row of a channels-last kernel, its bias, and a zero.

    For each `span` of channels there is a vector of biases, and then one for each number of the window.
    """
    outputs, inputs, height, width = shape
    pixels = REGISTER // span
    channels = outputs + -outputs % span
    order = np.full((channels, pixels, 1 + height * (width + pixels - 1) * inputs), shape.numel() + outputs)
    order[:outputs, :, 0] = shape.numel() + np.arange(outputs)[:, None]
    windows = order[:outputs, :, 1:].reshape(outputs, pixels, height, -1, inputs)
    for pixel in range(pixels):
        windows[:, pixel, :, pixel : pixel + width] = np.arange(shape.numel()).reshape(
            outputs, height, width, inputs
        )
    by_span = order.reshape(-1, span, *order.shape[1:])
    return torch.from_numpy(by_span.transpose(0, 3, 2, 1).flatten())


@lru_cache(maxsize=256)
def _window(shape: torch.Size, strides: tuple[int, ...], pixels: int) -> Array:
    """Where each number of a window lies from its corner, by row, column and channel."""
    inputs, height, width = shape
    y, x, channel = np.indices((height, width + pixels - 1, inputs))
    return (channel * strides[0] + y * strides[1] + x * strides[2]).ravel()


@lru_cache(maxsize=256)
def _starts(down: int, across: int, strides: tuple[int, ...], pixels: int) -> Array:
    """Each window's corner, block after block, and spare ones to fill the last step of the loop."""
    row, column, y, x = np.indices((down, across, 2, 2 // pixels))
    starts = ((2 * row + y) * strides[0] + (2 * column + x) * strides[1]).ravel()
    return np.pad(starts, (0, -len(starts) % _WINDOWS))


@part
def largest(four: tuple[Vector, ...]) -> tuple[Vector, Vector]:
    """The maximum and its place. Of equals the first wins, as in torch."""
    best = four[0]
    place = filled(0, LANES)
    for other in range(1, 4):
        place = if_larger(four[other], best, filled(other, LANES), place)
        best = if_larger(four[other], best, four[other], best)
    return best, place


@part
def _four(starts: Array, first: int, origin: int) -> tuple[int, ...]:
    return (
        origin + starts[first],
        origin + starts[first + 1],
        origin + starts[first + 2],
        origin + starts[first + 3],
    )


@part
def _add_tap(sums: tuple[Vector, ...], tap: Vector, images: Array, corners: tuple[int, ...], at: int) -> Any:
    return (
        sums[0] + tap * images[np.uint64(corners[0] + at)],
        sums[1] + tap * images[np.uint64(corners[1] + at)],
        sums[2] + tap * images[np.uint64(corners[2] + at)],
        sums[3] + tap * images[np.uint64(corners[3] + at)],
    )


@loop
def _convolve(
    low: int,
    high: int,
    values: Array,
    places: Array,
    images: Array,
    taps: Array,
    starts: Array,
    window: Array,
    sizes: tuple[int, ...],
) -> None:
    batch, client_stride, image_stride, blocks, outputs, span = sizes
    if REGISTER == LANES:
        # No other is possible there, and a constant gives faster code.
        span = LANES
    spans = -(-outputs // span)
    # The latest sums, by block, place and channel.
    sums = np.empty(_WINDOWS * REGISTER, np.float32)
    at_once = len(sums) // (4 * span)
    for image in range(low, high):
        client = image // batch
        origin = client * client_stride + image % batch * image_stride
        for first_channel in range(0, outputs, span):
            own = (client * spans + first_channel // span) * (1 + len(window)) * REGISTER
            bias = load(taps, own, REGISTER)
            for step in range(len(starts) // _WINDOWS):
                here = _four(starts, step * _WINDOWS, origin)
                there = _four(starts, step * _WINDOWS + 4, origin)
                first = second = bias, bias, bias, bias
                for number in range(len(window)):
                    tap = load(taps, own + (1 + number) * REGISTER, REGISTER)
                    first = _add_tap(first, tap, images, here, window[number])
                    second = _add_tap(second, tap, images, there, window[number])
                for number, total in enumerate(first + second):
                    store(sums, number * REGISTER, total)
                for block in range(step * at_once, min((step + 1) * at_once, blocks)):
                    for channel in range(first_channel, first_channel + span, LANES):
                        at = 4 * (block - step * at_once) * span + channel - first_channel
                        top = load(sums, at, LANES), load(sums, at + span, LANES)
                        bottom = load(sums, at + 2 * span, LANES), load(sums, at + 3 * span, LANES)
                        best, place = largest(top + bottom)
                        pixel = image * blocks + block
                        # A part of a vector is slow to store on some CPUs.
                        if channel + LANES <= outputs:
                            store(values, pixel * outputs + channel, best)
                        else:
                            store_first(values, pixel * outputs + channel, best, outputs - channel)
                        if len(places):
                            store(places, pixel * spans * span + channel, place)
