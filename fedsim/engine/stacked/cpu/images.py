"""Images as the loops read them: padded, channels last, and one after another in flat memory."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

SLACK = 16
"""Zeros after each image, into which the last vector of a row may reach."""


@dataclass(frozen=True)
class Frame:
    """Room for an image, which lies `top` and `left` from the corner."""

    height: int
    width: int
    channels: int
    top: int = 0
    left: int = 0

    @property
    def row(self) -> int:
        return self.width * self.channels

    @property
    def size(self) -> int:
        return self.height * self.row + SLACK

    def zeros(self, clients: int, batch: int) -> Tensor:
        return torch.zeros(clients, batch, self.size, dtype=torch.float32)

    def whole(self, flat: Tensor) -> Tensor:
        """A [client, batch, channel, height, width] view of these frames."""
        shape = *flat.shape[:2], self.channels, self.height, self.width
        return flat.as_strided(shape, (*flat.stride()[:2], 1, self.row, self.channels))

    def inside(self, flat: Tensor, height: int, width: int) -> Tensor:
        """The same for the images in them."""
        return self.whole(flat)[..., self.top : self.top + height, self.left : self.left + width]

    def holding(self, images: Tensor) -> Tensor:
        """A framed copy of [client, batch, channel, height, width]."""
        if images.shape[3:] == (self.height, self.width):
            flat = torch.empty(*images.shape[:2], self.size, dtype=torch.float32)
            flat[..., -SLACK:] = 0
        else:
            flat = self.zeros(*images.shape[:2])
        self.inside(flat, *images.shape[3:]).copy_(images)
        return flat


@lru_cache(maxsize=256)
def corners(frame: Frame, down: int, across: int, side: int) -> np.ndarray:
    """Where each of these squares begins within a frame, row by row."""
    return side * (frame.row * np.arange(down)[:, None] + frame.channels * np.arange(across)).ravel()


def output_size(images: Tensor, kernel: Tensor, padding: tuple[int, int]) -> tuple[int, int]:
    height, width = (
        side + 2 * pad - window + 1
        for side, window, pad in zip(images.shape[3:], kernel.shape[3:], padding, strict=True)
    )
    return height, width
