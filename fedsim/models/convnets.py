"""Plain stacks of convolutions. Each takes (channels, height, width) and the number of classes."""

from torch import nn

from fedsim.errors import require
from fedsim.models.layers import Norm, Shape, conv3x3, group_norm

CNN_WIDTHS = (32, 64, 128, 128)
VGG_WIDTHS = (64, 128, 256, 512, 512)
# Smaller maps are not pooled: BatchNorm cannot train on a single 1×1 map, as a pass's last batch may be.
SMALLEST_POOLED = 4


def cnn(shape: Shape, classes: int, norm: Norm = nn.BatchNorm2d) -> nn.Module:
    channels, height, width = shape
    layers: list[nn.Module] = []
    for channels_out in CNN_WIDTHS:
        layers.append(conv3x3(channels, channels_out))
        if min(height, width) >= SMALLEST_POOLED:
            layers.append(nn.MaxPool2d(2))
            height //= 2
            width //= 2
        layers += [norm(channels_out), nn.ReLU()]
        channels = channels_out
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * height * width, classes))


def cnn_gn(shape: Shape, classes: int) -> nn.Module:
    return cnn(shape, classes, group_norm)


def lenet(shape: Shape, classes: int) -> nn.Module:
    _require_side("lenet", shape, 16)
    height, width = (((side - 4) // 2 - 4) // 2 for side in shape[1:])
    return nn.Sequential(
        nn.Conv2d(shape[0], 6, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(6, 16, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * height * width, 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, classes),
    )


def lenet_moon(shape: Shape, classes: int) -> nn.Module:
    """MOON's authors put a projection between LeNet's 84 features and the head."""
    body = list(lenet(shape, classes).children())[:-1]
    return nn.Sequential(*body, nn.Linear(84, 84), nn.ReLU(), nn.Linear(84, 256), nn.Linear(256, classes))


def cnn2(shape: Shape, classes: int) -> nn.Module:
    _require_side("cnn2", shape, 6)
    height, width = ((side - 4) // 2 for side in shape[1:])
    model = nn.Sequential(
        nn.Conv2d(shape[0], 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.MaxPool2d(2),  # commutes with the ReLU, and leaves it a quarter of the work
        nn.ReLU(),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(64 * height * width, 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, classes),
    )
    for layer in model:
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


def vgg11(shape: Shape, classes: int) -> nn.Module:
    return _vgg(shape, classes, depths=(1, 1, 2, 2, 2))


def vgg16(shape: Shape, classes: int) -> nn.Module:
    return _vgg(shape, classes, depths=(2, 2, 3, 3, 3))


def _vgg(shape: Shape, classes: int, depths: tuple[int, ...]) -> nn.Module:
    channels, height, width = shape
    layers: list[nn.Module] = []
    for stage, (depth, channels_out) in enumerate(zip(depths, VGG_WIDTHS, strict=True)):
        if stage and min(height, width) >= SMALLEST_POOLED:
            layers.append(nn.MaxPool2d(2))
            height //= 2
            width //= 2
        for _ in range(depth):
            layers += [
                nn.Conv2d(channels, channels_out, 3, padding=1),
                nn.BatchNorm2d(channels_out),
                nn.ReLU(),
            ]
            channels = channels_out
    return nn.Sequential(*layers, nn.MaxPool2d((height, width)), nn.Flatten(), nn.Linear(channels, classes))


def _require_side(name: str, shape: Shape, least: int) -> None:
    require(
        min(shape[1:]) >= least,
        f"{name} needs images of at least {least}×{least}, not {shape[1]}×{shape[2]}; use --model cnn or mlp",
    )
