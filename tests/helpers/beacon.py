"""An algorithm whose messages are known beforehand, so that the final weights show what the stages did."""

from dataclasses import dataclass

from fedsim import Algorithm


@dataclass(frozen=True)
class Beacon(Algorithm):
    """Every client sends 3 and 4 times `loudness` for each weight. The server adds up the first."""

    loudness: float = 1.0

    def send(self, clients, server):
        return {"three": clients.zeros() + 3 * self.loudness, "four": clients.zeros() + 4 * self.loudness}

    def update(self, server, mean):
        server.x += mean["three"]


def zeros(shape, classes):
    from torch import nn

    model = nn.Sequential(nn.Linear(shape[0], 1000), nn.Linear(1000, classes))
    for weight in model.parameters():
        nn.init.zeros_(weight)
    return model


def normed(shape, classes):
    from torch import nn

    return nn.Sequential(nn.Linear(shape[0], 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, classes))
