"""A model in a file of its own, since every run reads and imports its model's whole file."""

from torch import nn


def small_net(shape, classes):
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 6, 3, bias=False), nn.Tanh()),
        *(nn.BatchNorm2d(6), nn.Flatten(), nn.LazyLinear(classes)),
    )
