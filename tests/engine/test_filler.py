"""BatchNorm on a batch that has been filled up, against ordinary PyTorch on the short one."""

import pytest
import torch
from rig import Rig, images
from torch import nn
from torch.nn import functional as F

from fedsim.engine.engines import Plain, Tuned
from fedsim.engine.graphs import Eager
from fedsim.engine.stacked import filler
from fedsim.engine.stacked.tensor import Stacked

WIDTH = 6


class AsIfReplayed(Eager):
    """Asks for steps of few shapes, as a GPU does."""

    def __init__(self):
        self.segments = set()

    def replays(self, kind):
        return True

    def run(self, key, work, written):
        self.segments.add(key[2])
        return super().run(key, work, written)


def normalise_with_filler(sizes, values, mean, var, weight, bias):
    real = torch.arange(WIDTH) < torch.tensor(sizes)[:, None]
    others = [None if value is None else Stacked(value) for value in (mean, var, weight, bias)]
    with filler.left_out(real, mean.dtype):
        output = F.batch_norm(Stacked(values), *others, True, 0.3, 1e-2).rows
    return output, others[0].rows, others[1].rows


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("shape", [(3,), (1, 5), (3, 4, 2), (2, 1, 1), (2, 2, 3, 2)], ids=str)
def test_outputs_statistics_and_gradients_are_those_of_the_short_batch(shape, affine):
    torch.manual_seed(0)
    sizes = [WIDTH, 2, 5, 0]
    values = 3 + torch.randn(len(sizes), WIDTH, *shape, dtype=torch.float64)
    grad = torch.randn_like(values)
    for client, size in enumerate(sizes):
        values[client, size:] *= 1000
        grad[client, size:] = 0
    mean, var, weight, bias = torch.rand(4, len(sizes), shape[0], dtype=torch.float64).unbind()
    leaves = [leaf.clone().requires_grad_() for leaf in ([values, weight, bias] if affine else [values])]
    affine_part = leaves[1:] or [None, None]
    output, new_mean, new_var = normalise_with_filler(
        sizes, leaves[0], mean.clone(), var.clone(), *affine_part
    )
    grads = torch.autograd.grad(output, leaves, grad)
    assert all(tensor.isfinite().all() for tensor in (output, new_mean, new_var, *grads))
    assert not any(tensor[-1].any() for tensor in grads)

    for client, size in enumerate(sizes[:-1]):
        own = [leaf[client] for leaf in leaves[1:]] or [None, None]
        expected = F.batch_norm(leaves[0][client, :size], mean[client], var[client], *own, True, 0.3, 1e-2)
        expected_grads = torch.autograd.grad(expected, leaves, grad[client, :size])
        torch.testing.assert_close(output[client, :size], expected)
        torch.testing.assert_close((new_mean[client], new_var[client]), (mean[client], var[client]))
        for found, right in zip(grads, expected_grads, strict=True):
            torch.testing.assert_close(found[client], right[client])


def test_bf16_values_stay_bf16_and_their_statistics_do_not():
    torch.manual_seed(0)
    values = (20 + torch.randn(1, WIDTH, 3, 8, 8)).bfloat16()
    mean, var = torch.zeros(2, 1, 3)
    output, new_mean, new_var = normalise_with_filler([4], values, mean.clone(), var.clone(), None, None)
    expected = F.batch_norm(values[0, :4].float(), mean[0], var[0], None, None, True, 0.3, 1e-2)
    assert output.dtype == torch.bfloat16
    torch.testing.assert_close(output[0, :4].float(), expected, atol=1e-3, rtol=0.01)
    torch.testing.assert_close(new_mean, mean)
    torch.testing.assert_close(new_var, var, atol=0, rtol=0.005)


class Net(nn.Module):
    """`middle` is what a subclass does after the first BatchNorm."""

    def __init__(self, shape, classes):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.head = nn.Linear(4, classes)

    def middle(self, x):
        return x

    def forward(self, x):
        return self.head(self.middle(self.norm(self.conv(x)).tanh()).amax((2, 3)))


class AddsTheBatchMean(Net):
    def middle(self, x):
        return x + 0.05 * x.amax(0)


class DividesByItsSpread(Net):
    def middle(self, x):
        return x / x.std((2, 3), keepdim=True)


class CountsSamples(Net):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))

    def middle(self, x):
        if self.training:
            self.seen += len(x)
        return x


class NormalisesRows(Net):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.rows = nn.BatchNorm1d(4)

    def middle(self, x):
        return self.rows(x.permute(0, 2, 1, 3).flatten(0, 1)).unflatten(0, (len(x), -1)).transpose(1, 2)


class NormalisesVectors(Net):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.head = nn.Sequential(nn.BatchNorm1d(4, eps=0.1), self.head)


@pytest.mark.parametrize(
    ("model", "is_filled"),
    [
        (Net, True),
        (NormalisesVectors, True),
        (AddsTheBatchMean, False),
        (DividesByItsSpread, False),
        (CountsSamples, False),
        (NormalisesRows, False),
    ],
)
def test_only_a_model_that_mixes_nowhere_else_is_filled_and_each_trains_as_unfilled(
    tmp_path, model, is_filled
):
    rig = Rig(tmp_path, images(tmp_path, side=6, sizes=(14, 11, 6, 3)), model=model)
    assert rig.facts.mixes_only_in_batch_norm == is_filled
    assert not Plain(rig.layout, bf16=False).ignores_filler(rig.facts, width=4)
    graphs = AsIfReplayed()
    rig.assert_close(rig.train(Tuned, 4, graphs), rig.train(Plain, 1), 1e-3)
    assert all(segment.has_filler == is_filled for segment in graphs.segments)


@pytest.mark.parametrize("model", ["cnn", "resnet18"])
def test_built_in_models_with_batch_norm_are_filled(tmp_path, model):
    assert Rig(tmp_path, images(tmp_path, side=16), model=model).facts.mixes_only_in_batch_norm


def test_a_lone_sample_still_shares_its_statistics_with_filler(tmp_path):
    rig = Rig(tmp_path, images(tmp_path, side=6, sizes=(3, 2)), model=NormalisesVectors, batch_size=1)
    assert rig.facts.smallest_batch == 2
    rig.assert_close(rig.train(Tuned, 2, AsIfReplayed()), rig.train(Plain, 1), 1e-3)
