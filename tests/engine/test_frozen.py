"""Frozen weights exist once, in their own type."""

import pytest
import torch
from rig import Rig
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fedsim.engine.engines import Plain, Tuned
from fedsim.errors import BadInput
from fedsim.experiment.placement import Placement
from fedsim.process import machine
from fedsim.startup.memory import Footprint

WIDE = 300


class Backbone(nn.Module):
    """Frozen layers between trained ones. One of them is also read directly."""

    stored = torch.float32

    def __init__(self, num_classes):
        super().__init__()
        self.first = nn.Conv2d(3, 4, 3, stride=2)
        self.frozen = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(100, WIDE), nn.Tanh())
        self.read = nn.Linear(WIDE, WIDE)
        for part in (self.frozen, self.read):
            part.requires_grad_(False).bfloat16().to(self.stored)
        self.head = nn.Linear(WIDE, num_classes)

    def forward(self, x):
        return self.head(self.frozen(self.first(x)) @ self.read.weight)


class NarrowBackbone(Backbone):
    stored = torch.bfloat16


class Casts(TorchDispatchMode):
    """Notes the sizes of the tensors that change their type."""

    def __init__(self):
        super().__init__()
        self.sizes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._to_copy.default:
            self.sizes.add(args[0].numel())
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("engine", "wave"), [(Plain, 1), (Tuned, 3)])
def test_bf16_weights_keep_their_type_and_give_the_fp32_result(tmp_path, engine, wave):
    (tmp_path / "narrow").mkdir()
    narrow = Rig(tmp_path / "narrow", model=NarrowBackbone)
    wide = Rig(tmp_path, model=Backbone)
    assert narrow.state_dict()["frozen.2.weight"].dtype == torch.bfloat16
    wide.assert_close(narrow.train(engine, wave), wide.train(Plain, 1), 1e-3)


def test_the_backward_pass_keeps_no_wide_copy_of_a_dense_layer(tmp_path):
    layer = Rig(tmp_path, model=NarrowBackbone).layout.module.frozen[2]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing):
        layer(torch.randn(2, 100, requires_grad=True))
    assert [tensor.dtype for tensor in saved] == [torch.bfloat16]


@pytest.mark.parametrize(("engine", "wave"), [(Plain, 1), (Tuned, 3)])
def test_a_run_in_bf16_rounds_them_once_with_the_same_result(tmp_path, engine, wave):
    rig = Rig(tmp_path, model=Backbone)
    rig.layout.module.frozen[2].weight.data += 1e-5
    saved = rig.state_dict()["frozen.2.weight"].clone()
    expected = rig.train(engine, wave, bf16=True)
    rig.layout.round_frozen_weights()
    with Casts() as casts:
        found = rig.train(engine, wave, bf16=True)
    assert casts.sizes and casts.sizes.isdisjoint({100 * WIDE, WIDE * WIDE})
    assert torch.equal(found["weights"], expected["weights"])
    assert torch.equal(rig.state_dict()["frozen.2.weight"], saved)


def test_they_count_once_for_each_worker_and_not_as_activations(tmp_path, monkeypatch):
    rig = Rig(tmp_path, model=Backbone)
    assert rig.facts.frozen_bytes == 4 * (4 * 37 + 101 * WIDE + (WIDE + 1) * WIDE)
    assert rig.facts.sample_bytes < 20_000
    monkeypatch.setattr("fedsim.startup.memory._PROCESS", 0)
    monkeypatch.setattr(machine, "memory", lambda: 2 * rig.facts.frozen_bytes)
    footprint = Footprint(rig.experiment, rig.state, rig.facts)
    footprint.check(Placement(["cpu"], "gloo", 1))
    with pytest.raises(BadInput, match="frozen weights, which each worker holds"):
        footprint.check(Placement(["cpu", "cpu"], "gloo", 1))
