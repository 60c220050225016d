"""Models of dense layers alone, for inputs of any shape."""

import math
from itertools import pairwise

from torch import Tensor, nn

MLP_WIDTHS = (200, 200)


class Dense(nn.Module):
    """A perceptron with these hidden widths; with none, softmax regression."""

    def __init__(self, shape: tuple[int, ...], classes: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        widths = (math.prod(shape), *hidden)
        self.layers = nn.Sequential(nn.Flatten())
        for width_in, width in pairwise(widths):
            self.layers.extend([nn.Linear(width_in, width), nn.ReLU()])
        self.layers.append(nn.Linear(widths[-1], classes))

    def forward(self, x: Tensor) -> Tensor:
        # Integer features, such as counts, stay int64 in the data because an embedding needs them so.
        return self.layers(x if x.is_floating_point() else x.float())


def mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    return Dense(shape, classes, MLP_WIDTHS)


def linear(shape: tuple[int, ...], classes: int) -> nn.Module:
    return Dense(shape, classes, hidden=())
