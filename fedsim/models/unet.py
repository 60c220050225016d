"""A small U-Net, which scores each pixel. Ronneberger et al. (2015), https://arxiv.org/abs/1505.04597"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedsim.models.layers import Shape, conv3x3, group_norm

UNET_WIDTHS = (16, 32, 64, 128)


class UNet(nn.Module):
    """Gives [batch, class, height, width] for images of any size."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(_stage(*widths) for widths in pairwise((shape[0], *UNET_WIDTHS)))
        self.up = nn.ModuleList(_stage(deep + width, width) for deep, width in pairwise(UNET_WIDTHS[::-1]))
        self.head = nn.Conv2d(UNET_WIDTHS[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        maps: list[Tensor] = []
        for stage in self.down:
            maps.append(stage(F.max_pool2d(maps[-1], 2, ceil_mode=True) if maps else x))
        x = maps.pop()
        for stage in self.up:
            finer = maps.pop()
            x = stage(torch.cat([F.interpolate(x, finer.shape[2:]), finer], 1))
        return self.head(x)


def _stage(width_in: int, width: int) -> nn.Module:
    first = [conv3x3(width_in, width), group_norm(width), nn.ReLU()]
    return nn.Sequential(*first, conv3x3(width, width), group_norm(width), nn.ReLU())
