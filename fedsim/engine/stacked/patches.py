"""A convolution as a batched product of image patches, for the few channels that cuDNN groups badly."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.nn import functional as F

Pair = tuple[int, int]
FEW_CHANNELS = 32
"""Patches copy each pixel once for each place in the kernel, which wider layers cannot repay."""
_PREFERRED = ContextVar("patches", default=False)


@contextmanager
def preferred() -> Iterator[None]:
    """Within this scope, a wave's convolutions of few channels use patches."""
    token = _PREFERRED.set(True)
    try:
        yield
    finally:
        _PREFERRED.reset(token)


def serves(kernel: Tensor) -> bool:
    clients, _, channels = kernel.shape[:3]
    return _PREFERRED.get() and clients > 1 and channels <= FEW_CHANNELS


def conv2d(
    images: Tensor, kernel: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, dilation: Pair
) -> Tensor:
    """[client, batch, in, height, width] images, each client's under its [out, in, height, width] kernel."""
    device = images.device.type
    if torch.is_autocast_enabled(device) and kernel.dtype == torch.float32:
        # Before the patches, which are many times as large.
        images = images.to(torch.get_autocast_dtype(device))
        kernel = kernel.to(images.dtype)
    windows = images.permute(0, 1, 3, 4, 2)
    if any(padding):
        windows = F.pad(windows, (0, 0, padding[1], padding[1], padding[0], padding[0]))
    # `F.unfold` would launch a kernel for each image. This is a view, which one kernel copies.
    for axis in (0, 1):
        reach = (kernel.shape[3 + axis] - 1) * dilation[axis] + 1
        windows = windows.unfold(2 + axis, reach, stride[axis])
    windows = windows[..., :: dilation[0], :: dilation[1]]
    patches = windows.permute(0, 1, 2, 3, 5, 6, 4).reshape(*images.shape[:2], -1, kernel.shape[2:].numel())
    # A product for each image. With one for each client, the kernel's gradient would be a few long sums,
    # which leave most of a GPU idle.
    matrices = kernel.permute(0, 1, 3, 4, 2).flatten(2).mT
    output = patches @ matrices[:, None]
    if bias is not None:
        output = output + bias.to(output.dtype)[:, None, None]
    return output.unflatten(2, windows.shape[2:4]).permute(0, 1, 4, 2, 3)
