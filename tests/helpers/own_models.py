"""Models as users write them, for test_own_models.py."""

import torch
from torch import nn


def tied(shape, classes):
    first, second = nn.Linear(shape[0], shape[0]), nn.Linear(shape[0], shape[0])
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), first, nn.Linear(shape[0], classes))


def frozen(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 8).requires_grad_(False), nn.Tanh(), nn.Linear(8, classes))


class FrozenNorm(nn.Sequential):
    """As in fine-tuning: the statistics stay as they are."""

    def __init__(self, shape, classes):
        super().__init__(
            nn.Linear(shape[0], 6), nn.BatchNorm1d(6).requires_grad_(False), nn.Linear(6, classes)
        )

    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


class Unused(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.spare, self.head = nn.Linear(4, 4), nn.Linear(shape[0], classes)
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return self.head(x) / self.temperature


class Branching(nn.Linear):
    def __init__(self, shape, classes):
        super().__init__(shape[0], classes)

    def forward(self, x):
        return super().forward(x.tanh() if x.abs().max().item() > 1 else x)


def lazy(shape, classes):
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(classes))


def double(shape, classes):
    return lazy(shape, classes).double()


def weight_normed(shape, classes):
    return nn.utils.parametrizations.weight_norm(nn.Linear(shape[0], classes))


def scripted(shape, classes):
    return torch.jit.script(nn.Sequential(nn.Linear(shape[0], 8), nn.BatchNorm1d(8), nn.Linear(8, classes)))


def embedding(shape, classes):
    return nn.Sequential(nn.Embedding(20, 4, padding_idx=0), nn.Flatten(), nn.LazyLinear(classes))


def sparse_bag(shape, classes):
    return nn.Sequential(nn.EmbeddingBag(20, 4, sparse=True), nn.Linear(4, classes))


class Recurrent(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 4), nn.Linear(12, classes)
        self.lstm = nn.LSTM(4, 6, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, x):
        return self.head(self.lstm(self.words(x))[0][:, -1])


def transformer(shape, classes):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(20, 8), layer, nn.Flatten(), nn.Linear(8 * shape[0], classes))


class Viewing(nn.Module):
    """`view` fails on a channels-last activation."""

    def __init__(self, shape, classes):
        super().__init__()
        self.conv, self.head = (
            nn.Conv2d(shape[0], 4, 3),
            nn.Linear(4 * (shape[1] - 2) * (shape[2] - 2), classes),
        )

    def forward(self, x):
        return self.head(self.conv(x).relu().view(len(x), -1))


def two_scores(shape, classes):
    return nn.Linear(shape[0], 2)


class WrongWidth(nn.Linear):
    def __init__(self, shape, classes):
        super().__init__(99, classes)

    def forward(self, x):
        return super().forward(x.relu())


class FailsOnLongBatches(nn.Linear):
    def __init__(self, shape, classes):
        super().__init__(shape[0], classes)

    def forward(self, x):
        if len(x) > 10:
            raise ValueError("too many")
        return super().forward(x)


class FailsLater(nn.Linear):
    """The checks before the run try its shortest batch and its longest, which pass."""

    def __init__(self, shape, classes):
        super().__init__(shape[0], classes)

    def forward(self, x):
        if len(x) == 20:
            raise ValueError("too many")
        return super().forward(x)
