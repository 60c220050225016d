"""States that `fedsim.optim` saved in release 0.1.0, and where their training ended there.

With that release on the path, `python tests/helpers/stored_optim.py` wrote the file.
"""

import copy
from contextlib import closing
from pathlib import Path

import torch
from torch import nn

from fedsim import optim
from fedsim.algorithms.localsgd import LocalSGD
from fedsim.algorithms.overlap import Overlap
from fedsim.check.ranks import Ranks

PATH = Path(__file__).parents[1] / "stored" / "optim.pt"
ALGORITHMS = {"overlap": Overlap(gmf=0.7, alpha=0.6), "localsgd": LocalSGD(gmf=0.5), "scaffold": "scaffold"}
# The state is saved within a round, and under Overlap with an average in flight.
BEFORE, AFTER = range(8), range(8, 13)


def make(algorithm):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).double()
    second_rate = 0.01 if algorithm == "scaffold" else 0.05
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": second_rate}]
    return model, optim.wrap(model, torch.optim.SGD(groups, 0.01, momentum=0.9), ALGORITHMS[algorithm], tau=3)


def train(model, optimizer, rank, steps):
    for step in steps:
        x = (torch.arange(8.0).double() * (step + 1) + rank).sin().view(4, 2)
        (model(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.average()
    return copy.deepcopy(model.state_dict())


def record(rank):
    stored = {}
    for algorithm in ALGORITHMS:
        model, optimizer = make(algorithm)
        train(model, optimizer, rank, BEFORE)
        state = copy.deepcopy(optimizer.state_dict())
        stored[algorithm] = {"state": state, "end": train(model, optimizer, rank, AFTER)}
    return stored


if __name__ == "__main__":
    with closing(Ranks(2)) as ranks:
        torch.save(ranks.call(record), PATH)
