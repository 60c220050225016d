"""Residual networks for small images (He et al., 2016; Zagoruyko and Komodakis, 2016)."""

from collections import OrderedDict

from torch import Tensor, nn
from torch.nn import functional as F

from fedsim.models.layers import Norm, Shape, conv3x3, group_norm


class Block(nn.Module):
    """Two convolutions, added to their input."""

    def __init__(self, width_in: int, width: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.conv1 = conv3x3(width_in, width, stride)
        self.norm1 = norm(width)
        self.conv2 = conv3x3(width, width)
        self.norm2 = norm(width)
        self.shortcut = nn.Sequential()
        if stride != 1 or width_in != width:
            self.shortcut.extend([nn.Conv2d(width_in, width, 1, stride, bias=False), norm(width)])

    def forward(self, x: Tensor) -> Tensor:
        out = F.relu(self.norm1(self.conv1(x)))
        return F.relu(self.norm2(self.conv2(out)) + self.shortcut(x))


class WideBlock(nn.Module):
    """Normalises and activates before each convolution."""

    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm2d(width_in)
        self.conv1 = conv3x3(width_in, width, stride)
        self.norm2 = nn.BatchNorm2d(width)
        self.conv2 = conv3x3(width, width)
        reshapes = stride != 1 or width_in != width
        self.shortcut = nn.Conv2d(width_in, width, 1, stride, bias=False) if reshapes else None

    def forward(self, x: Tensor) -> Tensor:
        active = F.relu(self.norm1(x))
        out = self.conv2(F.relu(self.norm2(self.conv1(active))))
        return out + (x if self.shortcut is None else self.shortcut(active))


def resnet18(shape: Shape, classes: int, norm: Norm = nn.BatchNorm2d) -> nn.Module:
    width_in = 64
    parts = OrderedDict[str, nn.Module](
        stem=nn.Sequential(conv3x3(shape[0], width_in), norm(width_in), nn.ReLU())
    )
    for stage, width in enumerate((64, 128, 256, 512), start=1):
        first = Block(width_in, width, 1 if stage == 1 else 2, norm)
        parts[f"stage{stage}"] = nn.Sequential(first, Block(width, width, 1, norm))
        width_in = width
    parts["head"] = nn.Sequential(*_head(width_in, classes))
    return nn.Sequential(parts)


def resnet18_gn(shape: Shape, classes: int) -> nn.Module:
    return resnet18(shape, classes, group_norm)


def wrn28_10(shape: Shape, classes: int) -> nn.Module:
    return _wide_resnet(shape, classes, depth=28, widen=10)


def _wide_resnet(shape: Shape, classes: int, depth: int, widen: int) -> nn.Module:
    width_in = 16
    parts = OrderedDict[str, nn.Module](stem=conv3x3(shape[0], width_in))
    for stage, width in enumerate((16 * widen, 32 * widen, 64 * widen), start=1):
        first = WideBlock(width_in, width, 1 if stage == 1 else 2)
        others = [WideBlock(width, width, 1) for _ in range((depth - 4) // 6 - 1)]
        parts[f"stage{stage}"] = nn.Sequential(first, *others)
        width_in = width
    parts["head"] = nn.Sequential(nn.BatchNorm2d(width_in), nn.ReLU(), *_head(width_in, classes))
    model = nn.Sequential(parts)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return model


def _head(width: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]
