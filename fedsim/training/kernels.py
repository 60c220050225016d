"""Faster forms of three torch operations. Each is chosen from shapes and the device, never from a timing."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def conv2d(
    images: Tensor, kernel: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    """`F.conv2d`. On a CPU, a layer with too few channels to fill the vector registers is folded."""
    outputs, inputs, height, width = kernel.shape
    thin = (
        images.is_cpu and inputs <= 4 and outputs // groups < 16 and height == width and height in (3, 5, 7)
    )
    if thin and stride in (1, (1, 1)) and dilation in (1, (1, 1)) and not isinstance(padding, str):
        down, across = (padding, padding) if isinstance(padding, int) else padding
        if images.shape[2] % 2 == images.shape[3] % 2 == 0:
            padded = F.pad(images, (across, across, down, down)) if down or across else images
            return _folded_conv2d(padded, kernel, bias, groups)
    return F.conv2d(images, kernel, bias, stride, padding, dilation, groups)


def _folded_conv2d(images: Tensor, kernel: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """The same sums with each 2 x 2 block of pixels as four times the channels, going in and coming out."""
    outputs, inputs, size, _ = kernel.shape
    taps = F.pad(kernel.flatten(1), (0, 1)).index_select(1, _fold_map(inputs, size))
    folded = taps.view(4 * outputs, size // 2 + 1, size // 2 + 1, 4 * inputs).permute(0, 3, 1, 2)
    bias = None if bias is None else bias.repeat_interleave(4)
    return F.pixel_shuffle(F.conv2d(F.pixel_unshuffle(images, 2), folded, bias, groups=groups), 2)


@cache
def _fold_map(inputs: int, size: int) -> Tensor:
    """For each entry of a folded kernel, its place in the plain one; one past the end stands for 0."""
    places = torch.arange(inputs * size * size).view(inputs, size, size)
    shifted = [F.pad(places, (x, 1 - x, y, 1 - y), value=places.numel()) for y in (0, 1) for x in (0, 1)]
    return F.pixel_unshuffle(torch.stack(shifted), 2).permute(0, 2, 3, 1).flatten()


def dense(inputs: Tensor, weight: Tensor) -> Tensor:
    """[n, batch, in] times the transpose of [n, out, in]."""
    device = inputs.device.type
    if torch.is_autocast_enabled(device) and weight.dtype == torch.float32:
        inputs, weight = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (inputs, weight))
    return _Dense.apply(inputs, weight)


class _Dense(torch.autograd.Function):
    """`bmm`'s own backward pass gives the weight's gradient transposed, which is slow to copy."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return torch.bmm(inputs, weight.mT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        inputs, weight = ctx.saved_tensors
        return torch.bmm(grad, weight) if ctx.needs_input_grad[0] else None, torch.bmm(grad.mT, inputs)


def dropout(values: Tensor, p: float) -> Tensor:
    """`F.dropout`. On a CPU it spends 16 random bits on a value, and scales by the chance that they give."""
    dropped = round(p * 2**16)
    if not values.is_cpu or not 0 < dropped < 2**16:
        return F.dropout(values, p)
    seed = int(torch.randint(2**62, ()))
    keep = torch.from_numpy((random_bits(values.numel(), seed) >= dropped).view(np.uint8))
    # Laid out like the values, so that the product runs straight through memory.
    mask = keep.as_strided(values.shape, torch.empty_like(values).stride()).to(values.dtype)
    return values * mask.mul_(2**16 / (2**16 - dropped))


def random_bits(count: int, seed: int) -> np.ndarray:
    """Uniform 16-bit numbers, several times faster than from torch's CPU generator."""
    return np.random.SFC64(seed).random_raw(-(-count // 4)).view(np.uint16)[:count]
