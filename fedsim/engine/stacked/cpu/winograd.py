"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3), which needs a quarter of the multiplications.

Each 6 x 6 tile of the input and each kernel become a spectrum of 36 numbers. These multiply one to
one, and give a 4 x 4 tile of the output; the sum over channels makes that 36 matrix products.
cuDNN has such kernels, and oneDNN has none for training on a CPU.
"""

from typing import Any

import torch
from torch import Tensor

from fedsim.engine.stacked.cpu import spectra
from fedsim.engine.stacked.cpu.images import output_size

_OF_KERNEL = torch.from_numpy(spectra.OF_KERNEL)
_TILES = 256
"""About this many tiles are worked on together: enough for a fast product, and few enough for the cache."""


def pays(images: Tensor, kernel: Tensor, padding: tuple[int, int]) -> bool:
    """Whether the transforms cost clearly less than the multiplications that they save."""
    height, width = output_size(images, kernel, padding)
    tiles = -(-height // 4) * -(-width // 4)
    fits = kernel.shape[3:] == (3, 3) and not any(channels % spectra.LANES for channels in kernel.shape[1:3])
    return fits and images.shape[1] * tiles >= 32 and height * width >= 12 * tiles


def conv3x3(images: Tensor, kernel: Tensor, bias: Tensor | None, padding: tuple[int, int]) -> Tensor:
    """[client, batch, in, height, width] and [client, out, in, 3, 3], at stride 1."""
    size = output_size(images, kernel, padding)
    images = images.permute(1, 3, 4, 0, 2)
    kernel = kernel.permute(3, 4, 0, 1, 2)
    return _Convolution.apply(images, kernel, bias, padding, size).permute(3, 0, 4, 1, 2)


class _Convolution(torch.autograd.Function):
    """Images are [batch, height, width, client, channel], and kernels [3, 3, client, out, in]."""

    @staticmethod
    def forward(
        ctx: Any,
        images: Tensor,
        kernel: Tensor,
        bias: Tensor | None,
        pad: tuple[int, int],
        size: tuple[int, int],
    ) -> Tensor:
        batch = len(images)
        clients, outputs, inputs = kernel.shape[2:]
        down, across = (-(-side // 4) for side in size)
        result = images.new_empty(batch, *size, clients, outputs)
        ctx.input_grid = (*images.shape[1:], down, across, *pad)
        ctx.output_grid = (*result.shape[1:], down, across, 0, 0)
        ctx.shape = images.shape
        ctx.tiles = down * across
        ctx.parts = min(batch, max(1, batch * ctx.tiles // _TILES))
        kernels = (_OF_KERNEL @ kernel.reshape(9, -1)).view(36 * clients, outputs, inputs)
        start = images.new_zeros(clients, outputs) if bias is None else bias.contiguous()
        saved = []
        for part, into in zip(images.tensor_split(ctx.parts), result.tensor_split(ctx.parts), strict=True):
            spectrum = images.new_empty(36 * clients, len(part) * ctx.tiles, inputs)
            spectra.of_inputs(len(part), part.contiguous(), spectrum, ctx.input_grid)
            spectra.to_outputs(len(part), into, torch.bmm(spectrum, kernels.mT), ctx.output_grid, start)
            if ctx.needs_input_grad[1]:
                saved.append(spectrum)
        ctx.save_for_backward(kernels, *saved)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        kernels, *saved = ctx.saved_tensors
        clients, outputs = grad.shape[3:]
        for_images, for_kernel, for_bias = ctx.needs_input_grad[:3]
        images = grad.new_empty(ctx.shape)
        total = torch.empty_like(kernels)
        pieces = zip(grad.tensor_split(ctx.parts), images.tensor_split(ctx.parts), strict=True)
        for number, (part, into) in enumerate(pieces):
            spectrum = grad.new_empty(36 * clients, len(part) * ctx.tiles, outputs)
            spectra.of_output_gradient(len(part), part.contiguous(), spectrum, ctx.output_grid)
            if for_kernel:
                total.baddbmm_(spectrum.mT, saved[number], beta=0 if number == 0 else 1)
            if for_images:
                spectra.add_to_input_gradient(
                    len(part), into.zero_(), torch.bmm(spectrum, kernels), ctx.input_grid
                )
        return (
            images if for_images else None,
            (_OF_KERNEL.T @ total.view(36, -1)).view(3, 3, clients, outputs, -1) if for_kernel else None,
            grad.sum((0, 1, 2)) if for_bias else None,
            None,
            None,
        )
