"""Patches and side-by-side steps against ordinary PyTorch. tests/gpu has their streams and graphs."""

import own_models
import pytest
import torch
from choosing import PLAIN_SGD, table
from hypothesis import given, settings
from hypothesis import strategies as st
from rig import Rig
from torch import nn
from torch.nn import functional as F

from fedsim.engine.checks.engines import why_not_side_by_side, why_not_tuned
from fedsim.engine.checks.reference import StepShape
from fedsim.engine.patched import Patched
from fedsim.engine.stacked import patches
from fedsim.engine.streams import SideBySide

BATCHES = [StepShape(4, 3)]


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=40)
@given(window=pairs(1, 3), stride=pairs(1, 3), padding=pairs(0, 2), dilation=pairs(1, 2), bias=st.booleans())
def test_patches_give_each_clients_own_convolution(window, stride, padding, dilation, bias):
    generator = torch.Generator().manual_seed(0)
    images, kernels, offsets = operands = [
        torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True)
        for shape in ((2, 3, 2, 5, 7), (2, 4, 2, *window), (2, 4))
    ]
    found = patches.conv2d(images, kernels, offsets if bias else None, stride, padding, dilation)
    expected = torch.stack(
        [
            F.conv2d(x, w, b if bias else None, stride, padding, dilation)
            for x, w, b in zip(*operands, strict=True)
        ]
    )
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(y.sin().sum(), operands, allow_unused=True) for y in (found, expected)]
    torch.testing.assert_close(*gradients)


def small_convnet(shape, classes):
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding="same"), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 3, groups=2), nn.GroupNorm(2, 4), nn.Conv2d(4, 2, 3, stride=2, bias=False)),
        *(nn.Flatten(), nn.Linear(8, classes)),
    )


@pytest.mark.parametrize("kind", [Patched, SideBySide])
def test_a_wave_of_unequal_clients_trains_as_in_pytorch(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("FEDSIM_NUMBA", "0")
    rig = Rig(tmp_path, model=small_convnet, **PLAIN_SGD)
    rows = rig.train(kind, 3)
    for client in range(3):
        expected = rig.train_in_pytorch(small_convnet(None, 3), client)
        torch.testing.assert_close(rig.state_dict(rows, client), expected)


def test_the_check_sees_wrong_patches(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSIM_NUMBA", "0")
    rig = Rig(tmp_path, model=small_convnet)
    assert why_not_tuned(rig.reference, BATCHES, Patched) is None
    right = patches.conv2d
    monkeypatch.setattr(patches, "conv2d", lambda *args: right(*args).flip(0))
    assert "off" in why_not_tuned(rig.reference, BATCHES, Patched)
    assert why_not_tuned(rig.reference, BATCHES) is None


class Recurrent(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.lstm = nn.LSTM(2, classes, batch_first=True)

    def forward(self, x):
        return self.lstm(x.view(len(x), -1, 2))[0][:, -1]


class Noisy(nn.Linear):
    def __init__(self, shape, classes):
        super().__init__(shape[0], classes)

    def forward(self, x):
        return super().forward(x + 0.1 * torch.randn_like(x))


class WithScratch(nn.Linear):
    def __init__(self, shape, classes):
        super().__init__(shape[0], classes)
        self.register_buffer("scratch", torch.zeros(shape[0]), persistent=False)

    def forward(self, x):
        return super().forward(x - self.scratch.copy_(x.mean(0)))


@pytest.mark.parametrize("model", [Recurrent, Noisy, own_models.lazy, own_models.Unused, own_models.tied])
def test_any_ordinary_model_may_run_side_by_side(tmp_path, model):
    rig = Rig(tmp_path, table(tmp_path), model=model)
    assert why_not_side_by_side(SideBySide(rig.layout, bf16=False), rig.reference, BATCHES) is None


def test_clients_that_would_race_for_scratch_may_not(tmp_path):
    rig = Rig(tmp_path, table(tmp_path), model=WithScratch)
    rig.layout.module.scratch.zero_()
    reason = why_not_side_by_side(SideBySide(rig.layout, bf16=False), rig.reference, BATCHES)
    assert "writes to scratch" in reason
    assert not rig.layout.module.scratch.any()
