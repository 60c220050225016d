"""Passes over all of each client's data, which take several pieces at once."""

import numpy as np
import pytest
import torch
from rig import Rig, images
from torch import nn

from fedsim.engine.client_data import ClientData
from fedsim.engine.engines import Plain, Tuned
from fedsim.engine.passes import Passes

SIZES = (9, 1, 6, 7, 2, 12)
CLIENTS = np.array([4, 0, 5, 1, 3, 2])


def bare(shape, classes):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(36, classes))


def normed(shape, classes):
    return nn.Sequential(*bare(shape, 5), nn.BatchNorm1d(5, eps=0.1), nn.Tanh(), nn.Linear(5, classes))


def data_of(rig, engine):
    return ClientData(rig.experiment, rig.feed, Passes(engine(rig.layout, bf16=False)), rig.facts)


@pytest.mark.parametrize("model", [bare, normed])
@pytest.mark.parametrize("rows", [1, len(CLIENTS)])
def test_pieces_that_share_a_pass_give_what_each_gives_alone(tmp_path, model, rows):
    rig = Rig(tmp_path, images(tmp_path, 8, SIZES), model=model)
    torch.manual_seed(0)
    models = {kind: row.repeat(rows, 1) for kind, row in rig.start.items()}
    models["weights"] += 0.05 * torch.randn_like(models["weights"])
    models["buffers"] += torch.rand_like(models["buffers"])
    for answer in (ClientData.losses, ClientData.gradients):
        found, expected = (answer(data_of(rig, engine), CLIENTS, models) for engine in (Tuned, Plain))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "shapes"),
    [
        ({}, [(4, 12), (2, 2)]),
        ({"wave": 3}, [(3, 12), (1, 6), (2, 2)]),
        ({"deterministic": True}, [(1, size) for size in sorted(SIZES, reverse=True)]),
    ],
)
def test_clients_of_like_size_share_a_pass(tmp_path, monkeypatch, settings, shapes):
    rig = Rig(tmp_path, images(tmp_path, 8, SIZES), model=bare, **settings)
    found = []
    frozen = Passes.frozen

    def watched(passes, model, batch):
        found.append((batch.clients, batch.width))
        return frozen(passes, model, batch)

    monkeypatch.setattr(Passes, "frozen", watched)
    data_of(rig, Tuned).losses(CLIENTS, rig.start)
    assert found == shapes
