"""The GPU's joined casts, copies and counters, run on a CPU and compared with the plain engine."""

import pytest
import torch
from rig import Rig, images
from torch import nn

from fedsim.engine.engines import Plain, Tuned


class Awkward(nn.Module):
    """Uses one weight rounded and unrounded, one layer outside autocast, and reads a counter."""

    def __init__(self, shape, classes):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.second_norm = nn.BatchNorm2d(4)
        self.twice = nn.Linear(4, 4)
        self.head = nn.Linear(4, classes)

    def forward(self, x):
        x = self.second_norm(self.second_norm(self.norm(self.conv(x)).tanh()))
        x = x.square().mean((2, 3)) + self.conv.weight.sum((1, 2, 3))
        x = self.twice(self.twice(x)) + 0.1 * self.norm.num_batches_tracked
        with torch.autocast("cpu", enabled=False):
            return self.head(x.float())


@pytest.mark.parametrize("wave", [1, 3])
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-3), (True, 0.05)])
def test_staged_steps_train_as_plain_ones(tmp_path, monkeypatch, wave, bf16, tolerance):
    rig = Rig(tmp_path, images(tmp_path, side=6, sizes=(8, 8, 4)), model=Awkward)
    expected = rig.train(Plain, 1)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    found = rig.train(Tuned, wave, bf16=bf16)
    rig.assert_close(found, expected, tolerance)
    assert found["counters"].tolist() == [[2, 4], [2, 4], [1, 2]]


def test_only_convolutions_and_narrow_dense_weights_are_rounded_ahead(tmp_path, monkeypatch):
    rig = Rig(tmp_path, model="cnn2")
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with Tuned(rig.layout, bf16=True).bound(rig.layout.views(rig.start)) as weights:
        rounded = [weight.rounded is not None for weight in weights]
    assert rounded == [True, True, True, True, False, False, True, False]
