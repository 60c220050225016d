"""A wide dense layer under plain descent, whose clients share one copy of its weight."""

import pytest
import torch
from rig import Rig, images
from running import small, weights, write_blobs
from torch import nn
from torch.nn import functional as F

import fedsim
from fedsim.algorithms.fedlc import FedLC
from fedsim.engine.stacked.low_rank import LowRankLayers, standing_for
from fedsim.startup.choice.wide_layers import find_low_rank_slots
from fedsim.startup.memory import Footprint

DESCENT = {"algo": "fedavg", "momentum": 0, "weight_decay": 0, "engine": None, "workers": 1, "rounds": 3}
UNEQUAL = {"partition": "quantity:8", "clients": 12, "cohort": 7, "tau": None, "local_epochs": 1}


def wide(shape, classes):
    return nn.Sequential(
        nn.Linear(shape[0], 1024), nn.Tanh(), nn.Linear(1024, 256), nn.Tanh(), nn.Linear(256, classes)
    )


class ReadsItsWeight(nn.Sequential):
    def __init__(self, shape, classes):
        super().__init__(*wide(shape, classes))

    def forward(self, x):
        return super().forward(x) / self[2].weight.detach().abs().mean() / 60


class ComparesItsWeight(ReadsItsWeight):
    """At the start the comparison is false, as it is of a NaN."""

    def forward(self, x):
        return nn.Sequential.forward(self, x) / (1 + (self[2].weight.norm() > 100))


class DropsConnections(ReadsItsWeight):
    def forward(self, x):
        weight = F.dropout(self[2].weight, 0.1, self.training)
        return self[4](F.linear(self[0](x), weight, self[2].bias))


class KeepsFullPrecision(ReadsItsWeight):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return nn.Sequential.forward(self, x)


def rig_for(folder, model):
    data = {"dataset": write_blobs(folder / "blobs.npz"), "clients": 60}
    return Rig(folder, data, model=model, algo="fedavg", momentum=0, weight_decay=0)


@pytest.mark.parametrize(
    ("model", "bf16", "slots"),
    [
        (wide, True, [2]),
        (ComparesItsWeight, False, []),
        (DropsConnections, False, []),
        (KeepsFullPrecision, False, [2]),
        (KeepsFullPrecision, True, []),
    ],
)
@torch.no_grad()
def test_a_use_that_a_trial_step_would_not_show_keeps_the_copies(tmp_path, model, bf16, slots):
    rig = rig_for(tmp_path, model)
    assert find_low_rank_slots(rig.experiment, rig.problem, bf16, rig.state.server.hook_facts) == slots


def test_a_client_that_diverged_leaves_nothing_for_the_next_in_its_row():
    start = torch.arange(6.0).view(1, 2, 3)
    views = {"weights": [start.clone()]}
    layers = LowRankLayers(views, [0], steps=1, width=1, dtype=torch.float32)
    for value in (torch.nan, 1.0):
        layers.begin(views)
        inputs = torch.full((1, 1, 3), value)
        with layers.step(views, [start.clone()], 0, torch.tensor([0]), 1, torch.ones(1, 1)) as (model, _):
            (weight,) = model["weights"]
            with torch.enable_grad():
                output = standing_for(weight).linear(inputs, weight.requires_grad_(), None)
                output.sum().backward()
    torch.testing.assert_close(output.detach(), inputs @ start.mT)


def test_a_cpus_wave_of_shared_layers_still_fits_in_memory(tmp_path):
    rig = rig_for(tmp_path, lambda shape, classes: nn.Sequential(nn.Linear(8, 2048), nn.Linear(2048, 2048)))
    footprint = Footprint(rig.experiment, rig.state, rig.facts, low_rank=4 * 2048**2)
    assert 1 < footprint.largest_wave(1, None) <= 2**28 // footprint.client


def test_clients_with_wide_layers_of_their_own_still_share_a_wave(tmp_path):
    rig = Rig(tmp_path, images(tmp_path, side=32), model="cnn2", algo="lgfedavg")
    assert Footprint(rig.experiment, rig.state, rig.facts).largest_wave(1, None) == 3


def run(folder, **changes):
    return fedsim.run(**small(folder, **DESCENT | UNEQUAL | changes))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("model", "shared"), [(wide, ["2.weight"]), (ReadsItsWeight, [])])
def test_it_trains_as_plain_pytorch_does_if_the_weight_has_no_other_use(tmp_path, model, shared, device):
    found = run(tmp_path / "shared", model=model, device=device)
    assert found.info["low_rank"] == shared
    assert (found.info["steps"]["replayed"] > 0) == (device == "cuda")
    expected = run(tmp_path / "cpu", model=model, engine="plain")
    torch.testing.assert_close(weights(found.path), weights(expected.path), atol=1e-5, rtol=0)


class LooksTwice(FedLC):
    def correct(self, clients, server):
        clients.batch.look_along(0.3, normalise=True)
        clients.second_batch.look_along(-0.2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("algo", ["fedsam", LooksTwice])
def test_it_stays_shared_for_a_gradient_nearby(tmp_path, algo, device):
    found = run(tmp_path / "shared", model=wide, algo=algo, device=device)
    assert found.info["low_rank"] == ["2.weight"]
    assert (found.info["steps"]["replayed"] > 0) == (device == "cuda")
    expected = run(tmp_path / "cpu", model=wide, algo=algo, engine="plain")
    torch.testing.assert_close(weights(found.path), weights(expected.path), atol=1e-5, rtol=0)


@pytest.mark.gpu
def test_the_device_workload_shares_its_dense_layer_in_bf16(tmp_path, gpus):
    gpus.set(gpus=1)
    few = {"dataset": "synthetic", "train_samples": 80, "test_samples": 10, "clients": 4, "cohort": 4}
    found = fedsim.run(config="device", **few, rounds=2, precision="bf16", out=tmp_path / "cuda")
    assert found.info["low_rank"] == ["7.weight"]
    assert found.info["steps"] == {"taken": 4, "replayed": 2}
