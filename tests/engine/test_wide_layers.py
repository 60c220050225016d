"""A wide dense layer under plain descent, whose clients share one copy of its weight."""

import pytest
import torch
from running import small, weights
from torch import nn

import fedsim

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


@pytest.mark.gpu
def test_the_device_workload_shares_its_dense_layer_in_bf16(tmp_path, gpus):
    gpus.set(gpus=1)
    few = {"dataset": "synthetic", "train_samples": 80, "test_samples": 10, "clients": 4, "cohort": 4}
    found = fedsim.run(config="device", **few, rounds=2, precision="bf16", out=tmp_path / "cuda")
    assert found.info["low_rank"] == ["7.weight"]
    assert found.info["steps"] == {"taken": 4, "replayed": 2}
