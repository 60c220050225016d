"""The model of the stored runs that need BatchNorm."""

from torch import nn


def net(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, classes))
