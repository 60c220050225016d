"""A convolution at stride 1 together with the 2 x 2 max-pool that follows it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.engine.stacked.cpu import sparse
from fedsim.engine.stacked.cpu.images import Frame, corners, output_size
from fedsim.engine.stacked.cpu.lanes import Vector, filled, if_larger, load, store
from fedsim.engine.stacked.cpu.loops import Array, loop, part

_LANES = 8
_MOSTLY = 0.8
"""A wide layer's own backward pass wins if this much of its gradient is not zero, as before BatchNorm."""


def conv2d(
    images: Tensor, kernel: Tensor, bias: Tensor | None, padding: tuple[int, int], alone: Callable[[], Tensor]
) -> Tensor:
    """[client, batch, in, height, width] and [client, out, in, ...]. `alone` is the convolution itself."""
    outputs, inputs = kernel.shape[1:3]
    # Libraries are slow on few channels, as in LeNet or any first layer, and fast on many.
    if min(inputs, outputs) < 16 or outputs % _LANES:
        return _Pooled.apply(None, images.float(), kernel, bias, padding)
    whole = alone()
    if not whole.requires_grad:
        return _maxima(whole)
    return _Pooled.apply(whole.float(), images, kernel, bias, padding)


def _maxima(whole: Tensor) -> Tensor:
    """Without a backward pass, no places are needed, and only the maxima have to be cast."""
    height, width = (side - side % 2 for side in whole.shape[3:])
    rows = torch.maximum(whole[..., 0:height:2, :width], whole[..., 1:height:2, :width])
    blocks = torch.maximum(rows[..., 0::2], rows[..., 1::2]).movedim(2, 4)
    return blocks.new_empty(blocks.shape, dtype=torch.float32).copy_(blocks).movedim(4, 2)


class _Pooled(torch.autograd.Function):
    """The gradient goes either to `whole`, the convolution's output, or straight to its operands."""

    @staticmethod
    def forward(
        ctx: Any,
        whole: Tensor | None,
        images: Tensor,
        kernel: Tensor,
        bias: Tensor | None,
        pad: tuple[int, int],
    ) -> Tensor:
        clients, batch, inputs, height, width = images.shape
        outputs = kernel.shape[1]
        frame = Frame(height + 2 * pad[0], width + 2 * pad[1], inputs, *pad)
        # The convolution's output, with spare channels to fill the last vector.
        around = Frame(*output_size(images, kernel, pad), outputs + -outputs % _LANES)
        ctx.frame = frame
        ctx.around = around
        shape = clients, batch, around.height // 2, around.width // 2, around.channels
        # A place, 0 to 3, is where in its block the maximum lies. As a float, it fits the same vectors.
        places = kernel.new_empty(shape)
        values = kernel.new_empty(shape)
        if whole is None:
            flat = frame.holding(images)
            taps = F.pad(kernel.permute(0, 3, 4, 2, 1), (0, -outputs % _LANES)).unflatten(4, (-1, _LANES))
            start = values.new_zeros(clients, around.channels)
            start[:, :outputs] = 0 if bias is None else bias
            blocks = corners(frame, *shape[2:4], 2)
            window = (kernel.shape[3], kernel.shape[4] * inputs)
            sizes = frame.size, frame.row, inputs, around.channels, batch
            taps = taps.movedim(4, 1).contiguous()
            _convolve(clients * batch, values, places, flat, taps, start, blocks, window, sizes)
        else:
            flat = None
            _pool(clients * batch, values, places, whole.movedim(2, 4).contiguous(), *_blocks(around))
        ctx.save_for_backward(images, flat, kernel, places)
        return values[..., :outputs].movedim(4, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        images, flat, kernel, places = ctx.saved_tensors
        for_whole, for_images, for_kernel, for_bias = ctx.needs_input_grad[:4]
        frame = ctx.frame
        around = ctx.around
        outputs = kernel.shape[1]
        grad = grad.movedim(2, 4)
        grad = (F.pad(grad, (0, -outputs % _LANES)) if outputs % _LANES else grad).contiguous()
        if for_whole and np.count_nonzero(grad[0, 0].numpy()) > _MOSTLY * grad[0, 0].numel():
            whole = grad.new_empty(*grad.shape[:2], around.height, around.width, outputs)
            # An odd last row or column belongs to no block.
            whole[:, :, -1] = 0
            whole[:, :, :, -1] = 0
            _unpool(len(grad) * grad.shape[1], grad, places, whole, *_blocks(around))
            return whole.movedim(4, 2), None, None, None, None
        found: list[Tensor | None] = [None] * 5
        if for_images:
            found[1] = frame.inside(sparse.image_gradient(kernel, frame, grad, places), *images.shape[3:])
        if for_kernel:
            flat = frame.holding(images) if flat is None else flat
            found[2] = sparse.kernel_gradient(flat, frame, grad, places, kernel.shape)
        if for_bias:
            # The batch first, which leaves long rows for torch's vectors.
            found[3] = grad.sum(1).sum((1, 2))[:, :outputs]
        return tuple(found)


def _blocks(whole: Frame) -> tuple[Array, int, int, int]:
    return (
        corners(whole, whole.height // 2, whole.width // 2, 2),
        whole.height * whole.row,
        whole.row,
        whole.channels,
    )


@part
def _keep_largest(values: Array, places: Array, at: int, four: tuple[Vector, ...]) -> None:
    """Of equals the first wins, as in torch."""
    best = four[0]
    place = filled(0, _LANES)
    for other in range(1, 4):
        place = if_larger(four[other], best, filled(other, _LANES), place)
        best = if_larger(four[other], best, four[other], best)
    store(values, at, best)
    store(places, at, place)


@loop
def _pool(
    low: int,
    high: int,
    values: Array,
    places: Array,
    whole: Array,
    blocks: Array,
    size: int,
    row: int,
    step: int,
) -> None:
    for image in range(low, high):
        for block in range(len(blocks)):
            for channel in range(0, step, _LANES):
                at = image * size + blocks[block] + channel
                top = load(whole, at, _LANES), load(whole, at + step, _LANES)
                bottom = load(whole, at + row, _LANES), load(whole, at + row + step, _LANES)
                _keep_largest(values, places, (image * len(blocks) + block) * step + channel, top + bottom)


@loop
def _unpool(
    low: int,
    high: int,
    grad: Array,
    places: Array,
    whole: Array,
    blocks: Array,
    size: int,
    row: int,
    step: int,
) -> None:
    for image in range(low, high):
        for block in range(len(blocks)):
            for channel in range(0, step, _LANES):
                at = (image * len(blocks) + block) * step + channel
                rest = load(grad, at, _LANES)
                place = load(places, at, _LANES)
                zero = filled(0, _LANES)
                for number, shift in enumerate((0, step, row, row + step)):
                    own = if_larger(place, filled(number, _LANES), zero, rest)
                    rest = if_larger(place, filled(number, _LANES), rest, zero)
                    store(whole, image * size + blocks[block] + channel + shift, own)


@part
def _add_tap(sums: tuple[Vector, ...], tap: Vector, images: Array, at: int, step: int, row: int) -> Any:
    return (
        sums[0] + tap * images[np.uint64(at)],
        sums[1] + tap * images[np.uint64(at + step)],
        sums[2] + tap * images[np.uint64(at + row)],
        sums[3] + tap * images[np.uint64(at + row + step)],
    )


@loop
def _convolve(
    low: int,
    high: int,
    values: Array,
    places: Array,
    images: Array,
    taps: Array,
    bias: Array,
    blocks: Array,
    window: tuple[int, int],
    sizes: tuple[int, int, int, int, int],
) -> None:
    """Eight channels of two blocks at a time: eight sums keep the multipliers busy, and fit the registers."""
    height, run = window
    size, row, step, outputs, batch = sizes
    for image in range(low, high):
        for channel in range(0, outputs, _LANES):
            own = image // batch * outputs + channel
            start = load(bias, own, _LANES)
            for block in range(0, len(blocks), 2):
                other = min(block + 1, len(blocks) - 1)
                here = image * size + blocks[block]
                there = image * size + blocks[other]
                first = second = start, start, start, start
                for y in range(height):
                    for x in range(run):
                        tap = load(taps, own * height * run + (y * run + x) * _LANES, _LANES)
                        first = _add_tap(first, tap, images, here + y * row + x, step, row)
                        second = _add_tap(second, tap, images, there + y * row + x, step, row)
                _keep_largest(values, places, (image * len(blocks) + block) * outputs + channel, first)
                _keep_largest(values, places, (image * len(blocks) + other) * outputs + channel, second)
