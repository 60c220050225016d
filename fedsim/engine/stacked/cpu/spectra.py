"""Winograd's transforms, between tiles of images and their spectra.

Images are [batch, height, width, client * channel], and spectra [36, client, tile, channel].
Tiles lie four pixels apart, and are zero where they reach past the image.
"""

from typing import Any

import numpy as np

from fedsim.engine.stacked.cpu.lanes import Vector, filled, load, store
from fedsim.engine.stacked.cpu.loops import Array, loop, part

LANES = 16
# Points near 1 keep the transforms well conditioned; the sixth point is infinity.
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)

Grid = tuple[int, int, int, int, int, int, int, int]
"""The images' height, width, clients and channels; the tiles down and across; the padding above and left."""


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _along_one_side(matrix: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(matrix.round(12), np.float32)


OF_KERNEL = np.kron(_evaluation(3), _evaluation(3)).astype(np.float32)
"""[36, 9] a kernel's spectrum, as one product."""
_OF_INPUT = _along_one_side(np.linalg.inv(_evaluation(6)).T)
_OF_OUTPUT = _along_one_side(_evaluation(4))
_TO_INPUT = _along_one_side(_OF_INPUT.T)
_TO_OUTPUT = _along_one_side(_OF_OUTPUT.T)


@part
def _mix(matrix: Array, row: int, six: tuple[Vector, ...]) -> Vector:
    """The matrix is a constant, so the compiler unrolls this and leaves the zeros out."""
    total = filled(-0.0, LANES)
    for column in range(matrix.shape[1]):
        if matrix[row, column]:
            total += six[column] * matrix[row, column]
    return total


@part
def _column(array: Array, at: int, step: int) -> tuple[Vector, ...]:
    return (
        load(array, at, LANES),
        load(array, at + step, LANES),
        load(array, at + 2 * step, LANES),
        load(array, at + 3 * step, LANES),
        load(array, at + 4 * step, LANES),
        load(array, at + 5 * step, LANES),
    )


@part
def _transform(
    matrix: Array, source: Array, at: int, step: int, half: Array, target: Array, to: int, gap: int
) -> None:
    """Multiply a square of vectors, in rows of six, by the matrix from the left and from the right."""
    for x in range(matrix.shape[1]):
        six = _column(source, at + x * step, 6 * step)
        for y in range(len(matrix)):
            store(half, (6 * y + x) * LANES, _mix(matrix, y, six))
    for y in range(len(matrix)):
        six = _column(half, 6 * y * LANES, LANES)
        for x in range(len(matrix)):
            store(target, to + (6 * y + x) * gap, _mix(matrix, x, six))


@part
def _locate(number: int, tiles: int, grid: Grid) -> Any:
    """A tile's first pixel and its spectrum, and which of its rows and columns lie in the image."""
    height, width, clients, channels, down, across, top, left = grid
    tile, client = divmod(number, clients)
    y = tile // across % down * 4 - top
    x = tile % across * 4 - left
    pixel = (((tile // (down * across) * height + y) * width + x) * clients + client) * channels
    return pixel, (client * tiles + tile) * channels, (max(-y, 0), height - y), (max(-x, 0), width - x)


@part
def _analyse(matrix: Array, low: int, high: int, images: Array, spectra: Array, grid: Grid) -> None:
    _, width, clients, channels, down, across, _, _ = grid
    side = matrix.shape[1]
    gap = len(spectra) // 36
    step = clients * channels
    square = np.zeros(36 * LANES, np.float32)
    half = np.zeros(36 * LANES, np.float32)
    for number in range(low * down * across * clients, high * down * across * clients):
        pixel, spectrum, rows, columns = _locate(number, gap // step, grid)
        for channel in range(0, channels, LANES):
            for y in range(side):
                for x in range(side):
                    inside = rows[0] <= y < rows[1] and columns[0] <= x < columns[1]
                    at = pixel + (y * width + x) * step + channel
                    store(
                        square, (6 * y + x) * LANES, load(images, at, LANES) if inside else filled(0, LANES)
                    )
            _transform(matrix, square, 0, LANES, half, spectra, spectrum + channel, gap)


@part
def _synthesise(
    matrix: Array, low: int, high: int, images: Array, spectra: Array, grid: Grid, bias: Array
) -> None:
    """Tiles of four are written, with the bias. Tiles of six overlap, and are added."""
    _, width, clients, channels, down, across, _, _ = grid
    side = len(matrix)
    gap = len(spectra) // 36
    step = clients * channels
    square = np.zeros(36 * LANES, np.float32)
    half = np.zeros(36 * LANES, np.float32)
    for number in range(low * down * across * clients, high * down * across * clients):
        pixel, spectrum, rows, columns = _locate(number, gap // step, grid)
        for channel in range(0, channels, LANES):
            _transform(matrix, spectra, spectrum + channel, gap, half, square, 0, LANES)
            own = number % clients * channels + channel
            for y in range(rows[0], min(rows[1], side)):
                for x in range(columns[0], min(columns[1], side)):
                    at = pixel + (y * width + x) * step + channel
                    before = load(bias, own, LANES) if side == 4 else load(images, at, LANES)
                    store(images, at, before + load(square, (6 * y + x) * LANES, LANES))


@loop
def of_inputs(low: int, high: int, images: Array, spectra: Array, grid: Grid) -> None:
    _analyse(_OF_INPUT, low, high, images, spectra, grid)


@loop
def of_output_gradient(low: int, high: int, images: Array, spectra: Array, grid: Grid) -> None:
    _analyse(_OF_OUTPUT, low, high, images, spectra, grid)


@loop
def to_outputs(low: int, high: int, images: Array, spectra: Array, grid: Grid, bias: Array) -> None:
    _synthesise(_TO_OUTPUT, low, high, images, spectra, grid, bias)


@loop
def add_to_input_gradient(low: int, high: int, images: Array, spectra: Array, grid: Grid) -> None:
    _synthesise(_TO_INPUT, low, high, images, spectra, grid, images)
