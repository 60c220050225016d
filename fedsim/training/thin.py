"""Convolutions with too few channels to fill a CPU's vector registers, as in LeNet. All at stride 1."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def pooled_conv2d(images: Tensor, kernel: Tensor, bias: Tensor | None, padding: tuple[int, int]) -> Tensor:
    """Convolve [client, batch, in, height, width], then take the maximum of each 2 x 2 block.

    The four places in a block become four times the output channels of a convolution at stride 2.
    """
    shifted = torch.cat([F.pad(kernel, (x, 1 - x, y, 1 - y)) for y in (0, 1) for x in (0, 1)], 1)
    biases = [None] * len(images) if bias is None else bias.repeat(1, 4)
    results = []
    # A call for each client: oneDNN has no fast kernel for groups of three channels.
    for one, weight, offset in zip(images, shifted.contiguous(), biases, strict=True):
        output = F.conv2d(one.contiguous(), weight, offset, 2, padding)
        places = output.view(1, len(one), 4, -1).permute(0, 3, 1, 2)
        results.append(F.max_pool2d(places, (1, 4)).permute(0, 2, 3, 1))
    return torch.cat(results).view(*images.shape[:2], -1, *output.shape[2:])


class InputGradient(torch.autograd.Function):
    """Gives `images` their gradient, for an `output` that was computed from a detached copy of them.

    With the batch innermost it is a few matrix products and long additions.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, images: Tensor, kernel: Tensor, padding: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(kernel)
        ctx.shape, ctx.padding = images.shape, padding
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kernel,), (top, left) = ctx.saved_tensors, ctx.padding
        (clients, batch, inputs, height, width), (down, across) = ctx.shape, grad.shape[3:]
        columns = grad.movedim(1, 4).flatten(2)
        total = grad.new_zeros(clients, inputs, height + 2 * top, width + 2 * left, batch)
        for y, taps in enumerate(kernel.permute(3, 0, 4, 2, 1).flatten(2, 3)):
            spread = torch.bmm(taps, columns).view(clients, -1, inputs, down, across, batch)
            for x, tap in enumerate(spread.unbind(1)):
                total[:, :, y : y + down, x : x + across].add_(tap)
        inner = total[:, :, top : top + height, left : left + width]
        return grad, inner.movedim(4, 1).contiguous(), None, None
