"""What a model reads or changes beside its weights is kept for each client, or the model is refused."""

import itertools
from types import SimpleNamespace

import device_models
import numpy as np
import pytest
import torch
from choosing import Chosen, table
from rig import images
from torch import nn
from torch.nn.utils import prune

from fedsim.engine.engines import Plain, Tuned
from fedsim.errors import BadInput
from fedsim.state.layout import Layout
from fedsim.tasks.batch import Batch
from fedsim.util.tensors import cloned

CALLS = 0


class Net(nn.Module):
    """Two dense layers. A subclass adds its state in `prepare`, and uses it in `between`."""

    def __init__(self, shape, classes):
        super().__init__()
        self.first, self.head = nn.Linear(shape[0], 5), nn.Linear(5, classes)
        self.prepare()

    def prepare(self):
        pass

    def between(self, x):
        return x

    def forward(self, x):
        return self.head(self.between(self.first(x)).tanh())


class Hooked(Net):
    def prepare(self):
        mask = torch.arange(30).view(5, 6) % 2
        self.first.weight.register_hook(lambda grad: grad * mask)


class Pruned(Net):
    def prepare(self):
        prune.random_unstructured(self.first, "weight", 0.5)


class Listed(Net):
    """It reaches a weight through a list."""

    def prepare(self):
        self.biases = [self.first.bias]

    def between(self, x):
        return x + 1e-3 * self.biases[0].detach()


class WarmsUp(Net):
    def prepare(self):
        self.steps = 0

    def between(self, x):
        if not self.training:
            return x
        self.steps += 1
        return x * min(1, self.steps / 5)


class PlainAverage(Net):
    def prepare(self):
        self.mean = torch.zeros(5)

    def between(self, x):
        if self.training:
            self.mean = 0.5 * self.mean + 0.5 * x.detach().mean(0)
        return x - self.mean if self.training or self.in_evaluation else x

    in_evaluation = False


class NarrowBuffers(Net):
    def prepare(self):
        self.register_buffer("steps", torch.zeros((), dtype=torch.int32))
        self.register_buffer("started", torch.tensor(False))

    def between(self, x):
        x = x * (1 + self.started + 0.1 * self.steps)
        if self.training:
            self.steps += 1
            self.started.fill_(True)
        return x


class FrozenStatistics(Net):
    def prepare(self):
        self.norm = nn.BatchNorm1d(5)
        for key in ("running_mean", "running_var"):
            self.norm._parameters[key] = nn.Parameter(self.norm._buffers.pop(key), requires_grad=False)

    def between(self, x):
        return self.norm(x)


class KeepsItsFeatures(Net):
    """Scratch values, which no later pass depends on."""

    def prepare(self):
        self.features = self.scale = None

    def between(self, x):
        self.features, self.batch = x, len(x)
        if self.scale is None:
            self.scale = torch.linspace(1, 2, 5)
        return x * self.scale


class FrozenBackbone(Net):
    def prepare(self):
        self.backbone = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout()).requires_grad_(False).eval()

    def between(self, x):
        return self.backbone(x)


@pytest.mark.parametrize(
    ("model", "engine"),
    [
        (Hooked, "plain"),
        (Pruned, "tuned"),
        (Listed, "plain"),
        (WarmsUp, "plain"),
        (PlainAverage, "tuned"),
        (NarrowBuffers, "tuned"),
        (FrozenStatistics, "tuned"),
        (KeepsItsFeatures, "tuned"),
        (FrozenBackbone, "tuned"),
    ],
)
def test_each_client_trains_as_a_module_of_its_own_would(tmp_path, model, engine):
    rig = Chosen(tmp_path, model)
    assert rig.engine.name == engine, rig.notes
    rig.assert_trains_as_in_pytorch(model)


class AverageInEvaluation(PlainAverage):
    in_evaluation = True


class UnsavedBuffer(AverageInEvaluation):
    def prepare(self):
        self.register_buffer("mean", torch.zeros(5), persistent=False)


class LateSwitch(WarmsUp):
    def between(self, x):
        self.steps += self.training
        return x * (1 if self.steps < 4000 else 3)


class CountsInAGlobal(Net):
    def between(self, x):
        global CALLS
        CALLS += 1
        return x


class CountsInItsClass(Net):
    shared = SimpleNamespace(calls=0)

    def between(self, x):
        self.shared.calls += 1
        return x


class CountsInAClosure(Net):
    def prepare(self):
        counter = itertools.count()
        self.first.register_forward_hook(lambda module, inputs, output: output * (next(counter) < 4000))


class OwnGenerator(Net):
    def prepare(self):
        self.random = np.random.default_rng(0)

    def between(self, x):
        return x * self.random.uniform()


class FirstBatchSetsTheScale(Net):
    def prepare(self):
        self.scale = None

    def between(self, x):
        self.scale = x.detach().std() if self.scale is None else self.scale
        return x / self.scale


class Remembers(Net):
    def prepare(self):
        self.bank = []

    def between(self, x):
        self.bank.append(x.detach())
        return x


class AccumulationHook(Net):
    def prepare(self):
        self.head.bias.register_post_accumulate_grad_hook(lambda weight: None)


class MergesInEvaluation(Net):
    """As some low-rank adapters do."""

    def prepare(self):
        self.first.requires_grad_(False)
        self.adapter = nn.Parameter(torch.zeros(5))

    def train(self, mode=True):
        if mode != self.training:
            self.first.bias.data += -self.adapter.data if mode else self.adapter.data
        return super().train(mode)

    def between(self, x):
        return x + self.adapter if self.training else x


class CopiesInEvaluation(Net):
    def train(self, mode=True):
        self.shift = None if mode else self.first.bias.detach().clone()
        return super().train(mode)

    def between(self, x):
        return x + (self.first.bias if self.training else self.shift)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (AverageInEvaluation, "changes mean in training and reads it in evaluation.*register_buffer"),
        (UnsavedBuffer, "changes mean in training.*persistent buffer"),
        (LateSwitch, "changes steps in training"),
        (CountsInAGlobal, "keeps the global CALLS from one batch to the next.*register_buffer"),
        (CountsInItsClass, "keeps CountsInItsClass.shared.calls"),
        (CountsInAClosure, "keeps the variable counter"),
        (OwnGenerator, "keeps random"),
        (FirstBatchSetsTheScale, "keeps scale"),
        (Remembers, "keeps bank"),
        (AccumulationHook, "head.bias has a hook.*register_hook"),
        (MergesInEvaluation, "keeps first.bias"),
        (CopiesInEvaluation, r"evaluation mode is off.*`eval\(\)` must not copy or change"),
    ],
)
def test_state_that_cannot_be_kept_is_refused_by_name(tmp_path, model, message):
    with pytest.raises(BadInput, match=message):
        Chosen(tmp_path, model)


class ChangesAtOneStep(Net):
    def prepare(self):
        self.register_buffer("steps", torch.tensor(0))
        self.scale = 1

    def between(self, x):
        self.steps += self.training
        if self.steps == 7:
            self.scale = 2
        return x * self.scale


def test_a_change_that_only_a_later_step_makes_ends_the_run(tmp_path):
    rig = Chosen(tmp_path, ChangesAtOneStep, table(tmp_path, samples=80))
    with pytest.raises(BadInput, match="has changed scale, which all clients share"):
        rig.train(Plain, 1)


def test_a_model_that_is_wholly_in_eval_trains_but_for_its_frozen_parts():
    frozen, norm = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()).requires_grad_(False), nn.BatchNorm1d(4)
    model = nn.Sequential(frozen, norm, nn.Dropout()).eval().append(nn.Linear(4, 3))
    layout = Layout(model, lambda module: False)
    layout.set_training(True)
    assert {module for module in model.modules() if not module.training} == set(frozen.modules())


def test_one_channel_batchnorm_runs_on_the_tuned_engine(tmp_path):
    def model(shape, classes):
        first = nn.Conv2d(3, 1, 1, bias=False), nn.BatchNorm2d(1), nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)
        return nn.Sequential(*first, nn.Flatten(), nn.Linear(2 * 14 * 14, classes))

    assert Chosen(tmp_path, model, images(tmp_path)).notes == []


class ScalesByItsLargest(Net):
    def between(self, x):
        return x / x.abs().max()


def test_samples_that_affect_each_other_are_noticed(tmp_path):
    mixing, usual = (Chosen(tmp_path, model).facts for model in (ScalesByItsLargest, Net))
    assert not mixing.ignores_filler
    assert usual.ignores_filler


@pytest.mark.parametrize("kind", [Plain, Tuned])
def test_a_pass_at_other_weights_leaves_the_bound_ones_alone(kind):
    torch.manual_seed(0)
    model, inputs = Net([6], 3), Batch({"x": torch.randn(1, 4, 6)})
    layout = Layout(model, lambda module: False)
    engine, rows, before = kind(layout, False), layout.read(), cloned(layout.read())
    teacher = layout.views(rows | {"weights": rows["weights"] * 2})
    with engine.bound(layout.views(rows)) as weights:
        alone = engine.forward(inputs)
        others = engine.output(teacher, inputs)
        assert layout.slots["weights"][0].get() is weights[0]
        assert torch.equal(engine.forward(inputs), alone)
        bias = engine._leaf(weights[1])
        (found,) = torch.autograd.grad(alone.sum(), bias)
    assert not torch.allclose(others, alone)
    torch.testing.assert_close(
        found.flatten(), torch.autograd.grad(model(inputs.fields["x"]).sum(), model.first.bias)[0]
    )
    torch.testing.assert_close((rows, layout.read()), (before, before), rtol=0, atol=0)


@pytest.mark.parametrize("engine", ["tuned", "plain"])
@pytest.mark.parametrize("model", [device_models.ForAGpu, device_models.ForTheFirstGpu])
def test_a_model_that_names_a_gpu_trains_on_the_cpu(tmp_path, model, engine):
    data = table(tmp_path, np.random.default_rng(0).normal(size=(24, 8)))
    Chosen(tmp_path, model, data, engine=engine).assert_trains_as_in_pytorch(device_models.Portable)
