"""What the built-in models share."""

from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from fedsim.data.readers.arrays import channels_last

Shape = tuple[int, ...]
Norm = Callable[[int], nn.Module]
GROUPS = 2


def group_norm(width: int) -> nn.Module:
    return nn.GroupNorm(GROUPS, width)


def conv3x3(width_in: int, width: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(width_in, width, 3, stride, padding=1, bias=False)


class ChannelsFirst(nn.Module):
    """Float images arrive as the user saved them, which may be channels last or without that axis."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.unsqueeze(1) if x.dim() == 3 else x.permute(0, 3, 1, 2)
        return x if x.is_floating_point() else x.float()


def on_images(make: Callable[[Shape, int], nn.Module], shape: Shape, classes: int) -> nn.Module:
    """Build a model that expects (channels, height, width) for images of any layout."""
    if len(shape) == 3 and not channels_last(shape):
        return make(shape, classes)
    height, width, channels = (*shape, 1)[:3]
    return nn.Sequential(OrderedDict(layout=ChannelsFirst(), net=make((channels, height, width), classes)))


def last_position(hidden: Tensor, mask: Tensor | None) -> Tensor:
    """Of [batch, position, width], each sample's vector at the last position that is not padding."""
    if mask is None:
        return hidden[:, -1]
    real = mask.to(hidden.dtype)
    is_last = real * (1 - F.pad(real[:, 1:], (0, 1)))
    return (hidden * is_last.unsqueeze(2)).sum(1)
