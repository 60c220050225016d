"""Models as users write them: the tuned engine trains each as the plain one does, or leaves it to that."""

import gc
import random

import pytest
import torch
from rig import Rig, images
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fedsim.adapter.repeatable import NoDropout
from fedsim.engine.checks.engines import why_not_tuned
from fedsim.engine.checks.reference import StepShape
from fedsim.engine.engines import Plain, Tuned
from fedsim.engine.stacked import kernels


class Net(nn.Module):
    """A convolution, then `middle(self, images)`, then a dense head."""

    def __init__(self, middle, layers):
        super().__init__()
        self.first, self.layers, self.head = nn.Conv2d(3, 4, 3), nn.Sequential(*layers), nn.LazyLinear(3)
        self.gain, self.gate = nn.Parameter(torch.ones(4, 1, 1)), nn.Parameter(torch.zeros(1))
        self.register_buffer("seen", torch.ones(4))
        self.middle = middle

    def forward(self, x):
        return self.head(self.middle(self, self.first(x)).flatten(1))


def rig_for(folder, middle):
    """`middle` is a function of the net and its images, or one of no arguments that gives layers."""

    def model(shape, classes):
        if middle.__code__.co_argcount:
            return Net(middle, [nn.Linear(9, 9), nn.Linear(9, 9)])
        return Net(lambda net, x: net.layers(x), middle())

    return Rig(folder, images(folder, 11, (8, 8)), model=model, momentum=0, weight_decay=0, lr=0.05)


def refusal(rig):
    return why_not_tuned(rig.reference, [StepShape(4, 3)])


def adds_to_a_slice(net, x):
    x[:, :2] += 1
    return x


def relu_without_gradient(net, x):
    with torch.no_grad():
        fixed = x.relu()
    return x + 0.01 * fixed


def weight_as_input(net, x):
    one, other = net.layers
    return one(x) + other(one.weight)


SERVED = {
    "in place": lambda: [
        nn.ReLU6(True),
        nn.Hardswish(True),
        nn.Flatten(),
        nn.ReLU(True),
        nn.Dropout(0.1, True),
    ],
    "dropouts": lambda: [nn.Dropout2d(0.1), nn.Dropout2d(0.1, True), nn.AlphaDropout(0.1)],
    "odd pool": lambda: [nn.ReLU(True), nn.MaxPool2d(2), nn.LayerNorm([4, 4, 4])],
    "conv1d": lambda: [nn.Flatten(2), nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2)],
    "depthwise": lambda: [nn.Conv2d(4, 8, 3, groups=4, padding=1, padding_mode="reflect")],
    "frozen": lambda: [nn.Conv2d(4, 4, 3).requires_grad_(False), nn.Linear(7, 5).requires_grad_(False)],
    "no bias": lambda: [nn.Linear(9, 5, bias=False), nn.ReLU(True)],
    "slice": adds_to_a_slice,
    "no_grad": relu_without_gradient,
    "weight as input": weight_as_input,
}


@pytest.mark.parametrize("name", SERVED)
def test_the_tuned_engine_serves(tmp_path, cpu_kernels, name):
    rig = rig_for(tmp_path, SERVED[name])
    assert refusal(rig) is None
    with NoDropout():
        rig.assert_close(rig.train(Tuned, 2), rig.train(Plain, 1), 1e-4)


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / 2

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def clamps_a_view(net, x):
    x[:, :2].clamp_(max=50)
    return x


def clamps_a_weight(net, x):
    net.gain.detach().clamp_(max=2)
    return x


def clamps_a_weight_itself(net, x):
    with torch.no_grad():
        net.gate.clamp_(max=2)
    return x + 1e-3 * net.gate


def updates_a_buffer_through_a_view(net, x):
    net.seen[:2].add_(1e-5)
    return x


def drops_from_a_view(net, x):
    F.dropout(x[:, :2], 0.5, net.training, inplace=True)
    return x


# The first steps of most of these agree on both engines, or nearly, and later ones would not.
REFUSED = {
    "view": (clamps_a_view, "through a view"),
    "view of a weight": (clamps_a_weight, "through a view"),
    "view of a buffer": (updates_a_buffer_through_a_view, "through a view"),
    "dropout on a view": (drops_from_a_view, "through a view"),
    "weight": (clamps_a_weight_itself, "a weight in place"),
    "function": (lambda net, x: x + net.gate * Halved.apply(x), "autograd function"),
    "checkpoint": (lambda net, x: checkpoint(net.layers, x, use_reentrant=False), "checkpointing"),
    "torch's random": (lambda net, x: x * (torch.rand(len(x), 1, 1, 1) > 1e-6), "random numbers"),
    "Python's random": (lambda net, x: x * (random.random() > 1e-6), "random numbers"),
    "cumulative": (lambda: [nn.BatchNorm2d(4, momentum=None)], "cannot batch"),
    "spectral": (lambda: [nn.utils.parametrizations.spectral_norm(nn.Linear(9, 5))], "cannot batch"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_plain_engine_takes_over(tmp_path, name):
    middle, reason = REFUSED[name]
    rig = rig_for(tmp_path, middle)
    assert reason in refusal(rig)
    assert rig.train(Plain, 1)["weights"].isfinite().all()


def limits_its_norm(net, x):
    net.head.weight.data = net.head.weight.data.renorm(2, 0, 0.1)
    net.gain.data.clamp_(max=0.5)
    return x * net.gain


def test_the_plain_engine_keeps_what_a_model_does_to_its_weights(tmp_path):
    def model(shape, classes):
        net = Net(limits_its_norm, [])
        net.head = nn.Linear(324, 3)
        return net

    rig = Rig(tmp_path, images(tmp_path, 11, (8,)), model=model, momentum=0, weight_decay=0, lr=0.05)
    assert refusal(rig)
    found = rig.state_dict(rig.train(Plain, 1))
    torch.testing.assert_close(found, rig.train_in_pytorch(model(None, 3), client=0))


def test_a_dense_layer_that_is_applied_twice_leaves_no_graph_behind(tmp_path):
    def alive():
        gc.collect()
        return sum(type(thing) is kernels._Dense._backward_cls for thing in gc.get_objects())

    rig = rig_for(tmp_path, lambda net, x: net.layers[0](net.layers[0](x).tanh()))
    rig.train(Tuned, 2)
    before = alive()
    rig.train(Tuned, 2)
    assert alive() == before
