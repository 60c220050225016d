"""Giving a pretrained model its images as it saw them in its own training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedsim.data.readers.arrays import channels_last
from fedsim.errors import require
from fedsim.models.layers import ChannelsFirst
from fedsim.models.samples import Samples


@dataclass(frozen=True)
class Pixels:
    """What a model expects. None is unknown."""

    channels: int
    size: Sequence[int] | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    """It wants (pixel / 255 - mean) / std."""


def convert_images(model: nn.Module, samples: Samples, wanted: Pixels) -> None:
    """Have the model scale and resize each batch first. Float images are taken to be scaled already."""
    shape = samples.shape
    is_channels_first = len(shape) == 3 and (bool(samples.mean) or not channels_last(shape))
    channels = shape[0] if is_channels_first else (*shape, 1)[2]
    require(
        channels in (1, wanted.channels),
        f"the model takes images of {wanted.channels} channels, and these have {channels}",
    )
    # Grey images gain their channels by broadcasting.
    scale = torch.ones(wanted.channels, 1, 1)
    offset = torch.zeros(wanted.channels, 1, 1)
    if samples.mean and wanted.mean is not None and wanted.std is not None:
        scale *= _by_channel(samples.std) / _by_channel(wanted.std)
        offset += (_by_channel(samples.mean) - _by_channel(wanted.mean)) / _by_channel(wanted.std)
    model.register_buffer("pixel_scale", scale, persistent=False)
    model.register_buffer("pixel_offset", offset, persistent=False)
    size = tuple(wanted.size) if wanted.size else None
    layout = nn.Identity() if is_channels_first else ChannelsFirst()

    def convert(model: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        images = layout(inputs[0]) * model.pixel_scale + model.pixel_offset
        if size and images.shape[2:] != size:
            shrinks = images.shape[2] > size[0] or images.shape[3] > size[1]
            images = F.interpolate(images, size, mode="bilinear", antialias=shrinks)
        return images, *inputs[1:]

    model.register_forward_pre_hook(convert)


def _by_channel(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)
