"""A convolution at stride 1 together with the 2 x 2 max-pool that follows it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

from fedsim.engine.stacked.cpu import narrow, sparse
from fedsim.engine.stacked.cpu.images import Frame, corners, output_size
from fedsim.engine.stacked.cpu.lanes import filled, if_larger, load, store
from fedsim.engine.stacked.cpu.loops import Array, loop
from fedsim.engine.stacked.cpu.narrow import LANES, largest

_MOSTLY = 0.8
"""A wide layer's own backward pass wins if this much of its gradient is not zero, as before BatchNorm."""
_copies = WeakIdKeyDictionary()
"""Each input's latest framed copy, for as long as the input lives."""


def conv2d(
    images: Tensor, kernel: Tensor, bias: Tensor | None, padding: tuple[int, int], alone: Callable[[], Tensor]
) -> Tensor:
    """[client, batch, in, height, width] and [client, out, in, ...]. `alone` is the convolution itself."""
    outputs, inputs = kernel.shape[1:3]
    # Libraries are slow on few channels, as in LeNet or any first layer, and fast on many.
    if min(inputs, outputs) < 16 or outputs % LANES:
        if not torch.is_grad_enabled():
            return narrow.maxima(images.float(), kernel, bias, padding)
        return _Pooled.apply(None, images.float(), kernel, bias, padding)
    whole = alone()
    if not whole.requires_grad:
        return _maxima(whole)
    return _Pooled.apply(whole, images, kernel, bias, padding)


def _maxima(whole: Tensor) -> Tensor:
    """Without a backward pass, no places are needed, and only the maxima have to be cast."""
    height, width = (side - side % 2 for side in whole.shape[3:])
    rows = torch.maximum(whole[..., 0:height:2, :width], whole[..., 1:height:2, :width])
    return _channels_last(torch.maximum(rows[..., 0::2], rows[..., 1::2])).movedim(4, 2)


def _channels_last(images: Tensor) -> Tensor:
    """Dense [client, batch, height, width, channel] in fp32, with one copy at most."""
    return images.movedim(2, 4).to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def _framed(images: Tensor, frame: Frame) -> Tensor:
    """A step's further gradients get the same batch, and so share its copy."""
    state = frame, images._version
    if images not in _copies or _copies[images][0] != state:
        _copies[images] = state, frame.holding(images)
    return _copies[images][1]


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
        around = Frame(*output_size(images, kernel, pad), outputs + -outputs % LANES)
        ctx.frame = frame
        ctx.around = around
        values = kernel.new_empty(clients, batch, around.height // 2, around.width // 2, outputs)
        # A place, 0 to 3, is where in its block the maximum lies. As a float, it fits the same vectors.
        places = kernel.new_empty(*values.shape[:4], around.channels)
        flat = None
        if whole is None:
            flat = _framed(images, frame)
            narrow.convolve(frame.whole(flat), kernel, bias, values, places)
        else:
            _pool(clients * batch, values, places, _channels_last(whole), *_blocks(around))
        ctx.save_for_backward(images, flat, kernel, places)
        return values.movedim(4, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        images, flat, kernel, places = ctx.saved_tensors
        for_whole, for_images, for_kernel, for_bias = ctx.needs_input_grad[:4]
        frame = ctx.frame
        around = ctx.around
        outputs = kernel.shape[1]
        grad = grad.movedim(2, 4)
        grad = (F.pad(grad, (0, -outputs % LANES)) if outputs % LANES else grad).contiguous()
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
            for channel in range(0, step, LANES):
                at = image * size + blocks[block] + channel
                top = load(whole, at, LANES), load(whole, at + step, LANES)
                bottom = load(whole, at + row, LANES), load(whole, at + row + step, LANES)
                best, place = largest(top + bottom)
                at = (image * len(blocks) + block) * step + channel
                store(values, at, best)
                store(places, at, place)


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
            for channel in range(0, step, LANES):
                at = (image * len(blocks) + block) * step + channel
                rest = load(grad, at, LANES)
                place = load(places, at, LANES)
                zero = filled(0, LANES)
                for number, shift in enumerate((0, step, row, row + step)):
                    own = if_larger(place, filled(number, LANES), zero, rest)
                    rest = if_larger(place, filled(number, LANES), rest, zero)
                    store(whole, image * size + blocks[block] + channel + shift, own)
