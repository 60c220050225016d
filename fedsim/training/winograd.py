"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3), which needs a quarter of the multiplications.

Each 6 x 6 tile of the input and each kernel become 36 numbers, which multiply one to one and give a
4 x 4 tile of the output. All three transforms, and the sum over channels, are matrix products.
cuDNN has such kernels, and oneDNN has none for training on a CPU.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

# Points near 1 keep the transforms well conditioned; the sixth point is infinity.
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
_TILES = 256
"""About this many tiles are worked on together: enough for a fast product, and few enough for the cache."""


def pays(images: Tensor, kernel: Tensor, padding: tuple[int, int]) -> bool:
    """Whether the transforms cost clearly less than the multiplications that they save."""
    height, width = (side + 2 * pad - 2 for side, pad in zip(images.shape[3:], padding, strict=True))
    tiles = -(-height // 4) * -(-width // 4)
    wide = min(kernel.shape[1:3]) >= 32
    return wide and images.shape[1] * tiles >= 32 and height * width >= 12 * tiles


def conv3x3(
    images: Tensor, kernel: Tensor, bias: Tensor | None, padding: tuple[int, int], pool: bool = False
) -> Tensor:
    """[client, batch, in, height, width] and [client, out, in, 3, 3], at stride 1.

    With `pool`, a 2 x 2 max-pool follows, on each tile while it is in the cache.
    """
    images, kernel = images.permute(0, 1, 3, 4, 2), kernel.permute(0, 3, 4, 1, 2)
    return _Convolution.apply(images, kernel, bias, padding, pool).permute(0, 1, 4, 2, 3)


@cache
def _transforms(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Those of an input tile [36, 36], of a kernel [36, 9] and, transposed, of an output tile [36, 16]."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    sides = np.linalg.inv(evaluation(6)).T, evaluation(3), evaluation(4)
    tile, kernel, output = (torch.from_numpy(np.kron(side, side)).to(dtype) for side in sides)
    return tile, kernel, output


def _tiles(images: Tensor, side: int, step: int) -> Tensor:
    """A [side, side, client, batch, down, across, channel] view of channels-last images."""
    return images.unfold(2, side, step).unfold(3, side, step).permute(5, 6, 0, 1, 2, 3, 4)


def _padded(images: Tensor, before: tuple[int, int], height: int, width: int) -> Tensor:
    below, right = height - before[0] - images.shape[2], width - before[1] - images.shape[3]
    sides = (0, 0, before[1], right, before[0], below)
    return F.pad(images, sides) if any(sides) else images


def _as_image(tiles: Tensor, side: int) -> Tensor:
    """[side * side, n] as one channels-last image with n channels."""
    return tiles.view(1, side, side, -1).permute(0, 3, 1, 2)


def _unpooled(tiles: Tensor, places: Tensor) -> Tensor:
    like = _as_image(tiles.new_empty(16, tiles.shape[1]), 4)
    spread = torch.ops.aten.max_pool2d_with_indices_backward(
        _as_image(tiles, 2), like, 2, 2, 0, 1, False, places
    )
    return spread.permute(0, 2, 3, 1).view(16, -1)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, images: Tensor, kernel: Tensor, bias: Tensor | None, pad: tuple[int, int], pool: bool
    ) -> Tensor:
        of_tile, of_kernel, of_output = _transforms(images.dtype)
        clients, batch, _, _, inputs = images.shape
        height, width = (side + 2 * extra - 2 for side, extra in zip(images.shape[2:4], pad, strict=True))
        down, across, outputs = -(-height // 4), -(-width // 4), kernel.shape[3]
        taps = kernel.permute(1, 2, 0, 3, 4).reshape(9, -1)
        kernels = (of_kernel @ taps).view(36 * clients, outputs, inputs)
        side = 2 if pool else 4
        result = images.new_empty(clients, batch, side * down, side * across, outputs)
        parts = max(1, batch * down * across // _TILES)
        spectra, ctx.places = [], []
        for part, into in zip(images.tensor_split(parts, 1), result.tensor_split(parts, 1), strict=True):
            tiles = _tiles(_padded(part, pad, 4 * down + 2, 4 * across + 2), 6, 4).reshape(36, -1)
            spectrum = (of_tile @ tiles).view(36 * clients, -1, inputs)
            products = torch.bmm(spectrum, kernels.mT).view(36, -1)
            values, target = of_output.T @ products, _tiles(into, side, side)
            if pool:
                values, places = F.max_pool2d(_as_image(values, 4), 2, return_indices=True)
                values = values.permute(0, 2, 3, 1)
                ctx.places.append(places)
            values = values.view(target.shape)
            target.copy_(values) if bias is None else torch.add(values, bias[:, None, None, None], out=target)
            if ctx.needs_input_grad[1]:
                spectra.append(spectrum)
        ctx.save_for_backward(kernels, *spectra)
        ctx.shape, ctx.pad, ctx.parts, ctx.tiling = images.shape, pad, parts, (side, down, across)
        return result[:, :, : height * side // 4, : width * side // 4]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        of_tile, of_kernel, of_output = _transforms(grad.dtype)
        kernels, *spectra = ctx.saved_tensors
        (clients, batch, height, width, inputs), outputs = ctx.shape, grad.shape[4]
        side, down, across = ctx.tiling
        for_images, for_kernel, for_bias = ctx.needs_input_grad[:3]
        images = grad.new_empty(clients, batch, 4 * down + 2, 4 * across + 2, inputs)
        total = torch.empty_like(kernels)
        pieces = zip(grad.tensor_split(ctx.parts, 1), images.tensor_split(ctx.parts, 1), strict=True)
        for number, (part, into) in enumerate(pieces):
            tiles = _tiles(_padded(part, (0, 0), side * down, side * across), side, side).contiguous()
            tiles = _unpooled(tiles.view(4, -1), ctx.places[number]) if ctx.places else tiles.view(16, -1)
            products = (of_output @ tiles).view(36 * clients, -1, outputs)
            if for_kernel:
                total.baddbmm_(products.mT, spectra[number], beta=min(number, 1))
            if for_images:
                target = _tiles(into, 6, 4)
                values = (of_tile.T @ torch.bmm(products, kernels).view(36, -1)).view(target.shape)
                # Tiles overlap by two pixels, so the margins are added after the cores, one at a time.
                into[:, :, -2:], into[:, :, :, -2:], target[:4, :4] = 0, 0, values[:4, :4]
                for margin in (np.s_[:4, 4:], np.s_[4:, :4], np.s_[4:, 4:]):
                    target[margin].add_(values[margin])
        taps = (of_kernel.T @ total.view(36, -1)).view(3, 3, clients, outputs, inputs)
        top, left = ctx.pad
        return (
            images[:, :, top : top + height, left : left + width] if for_images else None,
            taps.permute(2, 0, 1, 3, 4) if for_kernel else None,
            grad.sum((1, 2, 3)) if for_bias else None,
            None,
            None,
        )
