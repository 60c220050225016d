"""Ways to apply each client's own convolution to each client's own images, all at once.

Images are [client, batch, height, width, channel] and kernels [client, out, height, width, in]. A way first
lays them out as its previous layer would have left them, which is not timed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Way:
    clients: int
    stride: int
    padding: int

    def lay_out(self, images: Tensor) -> list[Tensor]:
        """The images, or a gradient of the output, in this way's own layout."""
        raise NotImplementedError

    def lay_out_kernels(self, kernels: Tensor) -> list[Tensor]:
        return [kernels.clone()]

    def convolve(self, images: list[Tensor], kernels: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError


class Separate(Way):
    """One ordinary convolution for each client."""

    def lay_out(self, images: Tensor) -> list[Tensor]:
        return [_channels_last(own.clone()) for own in images]

    def lay_out_kernels(self, kernels: Tensor) -> list[Tensor]:
        return self.lay_out(kernels)

    def convolve(self, images: list[Tensor], kernels: list[Tensor]) -> list[Tensor]:
        pairs = zip(images, kernels, strict=True)
        return [F.conv2d(own, kernel, None, self.stride, self.padding) for own, kernel in pairs]


class Grouped(Way):
    """The clients' channels side by side, with a group for each client."""

    def lay_out(self, images: Tensor) -> list[Tensor]:
        return [_channels_last(images.permute(1, 2, 3, 0, 4).flatten(3).contiguous())]

    def convolve(self, images: list[Tensor], kernels: list[Tensor]) -> list[Tensor]:
        joined = _channels_last(kernels[0].flatten(0, 1))
        return [F.conv2d(images[0], joined, None, self.stride, self.padding, groups=self.clients)]


class BlockDiagonal(Grouped):
    """One dense convolution whose kernel is zero between clients. It wastes arithmetic to suit cuDNN."""

    def convolve(self, images: list[Tensor], kernels: list[Tensor]) -> list[Tensor]:
        clients, outputs, height, width, inputs = kernels[0].shape
        dense = kernels[0].new_zeros(clients, outputs, height, width, clients, inputs)
        dense.diagonal(dim1=0, dim2=4).copy_(kernels[0].permute(1, 2, 3, 4, 0))
        joined = _channels_last(dense.flatten(4).flatten(0, 1))
        return [F.conv2d(images[0], joined, None, self.stride, self.padding)]


class Unfolded(Way):
    """Every window copied into a row, and then one batched matrix product."""

    def lay_out(self, images: Tensor) -> list[Tensor]:
        return [images.clone()]

    def convolve(self, images: list[Tensor], kernels: list[Tensor]) -> list[Tensor]:
        height, width = kernels[0].shape[2:4]
        padded = F.pad(images[0], (0, 0, *[self.padding] * 4)) if self.padding else images[0]
        # F.unfold would launch a kernel for each image. This view is copied by one.
        windows = padded.unfold(2, height, self.stride).unfold(3, width, self.stride)
        rows = windows.permute(0, 1, 2, 3, 5, 6, 4).flatten(4).flatten(1, 3)
        products = torch.bmm(rows, kernels[0].flatten(2).mT)
        return [products.unflatten(1, windows.shape[1:4])]


def _channels_last(tensor: Tensor) -> Tensor:
    """A view in torch's order of dimensions, of memory that stays as it is."""
    return tensor.permute(0, 3, 1, 2)
