"""Ways to apply each client's own convolution to each client's own images, all at once.

Images are [client, batch, height, width, channel] and kernels [client, out, height, width, in]. A way first
lays them out as its previous layer would have left them, which is not timed.
"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from fedsim.engine.stacked import convolution, patches
from fedsim.engine.stacked.tensor import grouped, ungrouped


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
    """fedsim's own: the clients' channels side by side, with a group for each client."""

    def lay_out(self, images: Tensor) -> list[Tensor]:
        return [grouped(_stacked(images))]

    def convolve(self, images: list[Tensor], kernels: list[Tensor]) -> list[Tensor]:
        steps = self.stride, self.padding, 1
        rows = ungrouped(images[0], self.clients)
        return [grouped(convolution.grouped_conv2d(_stacked(kernels[0]), None, steps, 1, rows))]


class BlockDiagonal(Grouped):
    """One dense convolution whose kernel is zero between clients. It wastes arithmetic to suit cuDNN."""

    def convolve(self, images: list[Tensor], kernels: list[Tensor]) -> list[Tensor]:
        clients, outputs, height, width, inputs = kernels[0].shape
        dense = kernels[0].new_zeros(clients, outputs, height, width, clients, inputs)
        dense.diagonal(dim1=0, dim2=4).copy_(kernels[0].permute(1, 2, 3, 4, 0))
        joined = _channels_last(dense.flatten(4).flatten(0, 1))
        return [F.conv2d(images[0], joined, None, self.stride, self.padding)]


class Patches(Grouped):
    """fedsim's own: every window copied into a row, and then a batched matrix product.

    It includes the copy back into the grouped layout, which the next layer would make.
    """

    def convolve(self, images: list[Tensor], kernels: list[Tensor]) -> list[Tensor]:
        steps = (self.stride, self.stride), (self.padding, self.padding), (1, 1)
        rows = ungrouped(images[0], self.clients)
        return [grouped(patches.conv2d(rows, _stacked(kernels[0]), None, *steps))]


def _stacked(tensor: Tensor) -> Tensor:
    """As `_channels_last`, for a tensor that has a row for each client."""
    return tensor.permute(0, 1, 4, 2, 3)


def _channels_last(tensor: Tensor) -> Tensor:
    """A view in torch's order of dimensions, of memory that stays as it is."""
    return tensor.permute(0, 3, 1, 2)
