"""The tuned engine's rules against torch's own operations, one client at a time."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from fedsim.training import engines, kernels, thin, winograd  # noqa: F401  (engines registers the rules)
from fedsim.training.stacked import Stacked

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
sides, paddings = st.integers(6, 13), st.tuples(st.integers(0, 2), st.integers(0, 2))


def operands(clients, batch, inputs, outputs, size, window, dtype=torch.float64):
    torch.manual_seed(0)
    shapes = (batch, inputs, *size), (outputs, inputs, *window), (outputs,)
    return [torch.randn(clients, *shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same(found, for_one, tensors, tolerance=1e-11):
    """The same values and the same gradients."""
    expected = torch.stack([for_one(*own) for own in zip(*tensors, strict=True)])
    assert found.shape == expected.shape
    grad, leaves = torch.randn_like(expected), [tensor for tensor in tensors if tensor.requires_grad]
    results = [(value, *torch.autograd.grad(value, leaves, grad)) for value in (found, expected)]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def stacked(function, tensors):
    return function(*map(Stacked, tensors)).rows


@quick
@given(st.integers(1, 3), st.sampled_from([1, 5, 131]), st.tuples(sides, sides), paddings)
def test_winograd_is_a_convolution(clients, batch, size, padding):
    tensors = operands(clients, batch, 3, 4, size, (3, 3))
    assert_same(winograd.conv3x3(*tensors, padding), lambda *own: F.conv2d(*own, padding=padding), tensors)
    pooled = winograd.conv3x3(*tensors, padding, pool=True)
    assert_same(pooled, lambda *own: F.max_pool2d(F.conv2d(*own, padding=padding), 2), tensors)


def test_winograd_in_fp32_is_right_to_rounding():
    tensors = operands(1, 16, 64, 64, (16, 16), (3, 3), torch.float32)
    assert winograd.pays(*tensors[:2], (1, 1))
    assert_same(winograd.conv3x3(*tensors, (1, 1)), lambda *own: F.conv2d(*own, padding=1), tensors, 1e-5)


@quick
@given(
    st.integers(1, 3), st.tuples(sides, sides), st.sampled_from([(1, 1), (3, 3), (5, 5), (2, 5)]), paddings
)
def test_the_thin_kernels_are_a_convolution_and_a_pool(clients, size, window, padding):
    def layer(*own):
        return F.max_pool2d(F.conv2d(*own, padding=padding), 2)

    tensors = operands(clients, 2, 3, 6, size, window)
    assert_same(thin.pooled_conv2d(*tensors, padding), layer, tensors)
    assert_same(stacked(layer, tensors), layer, tensors)


def relu_then_pool(*own):
    return F.max_pool2d(F.relu(F.conv2d(*own), inplace=True), 2, 2)


def used_twice(*own):
    value = F.conv2d(*own, padding="same")
    return F.max_pool2d(value, 2) + F.avg_pool2d(value.relu(), 2)


def first_needed_without_grad(*own):
    value = F.conv2d(*own).relu()
    with torch.no_grad():
        largest = value.max()
    return value / largest


def computed_without_grad(*own):
    with torch.no_grad():
        value = F.conv2d(*own)
    return F.max_pool2d(value, 2) + F.max_pool2d(F.conv2d(*own), 2)


@pytest.mark.parametrize(
    "layer",
    [
        relu_then_pool,
        used_twice,
        first_needed_without_grad,
        computed_without_grad,
        lambda *own: F.max_pool2d(F.conv2d(*own), 2, ceil_mode=True),
        lambda *own: F.max_pool2d(F.conv2d(*own), 3, stride=2, padding=1),
        lambda *own: F.max_pool2d(F.conv2d(*own, stride=2, dilation=2), 2),
        lambda *own: F.conv2d(*own, stride=[1], padding=[1]).flatten(1),
    ],
)
def test_work_that_is_put_off_changes_nothing(layer):
    tensors = operands(2, 3, 3, 6, (9, 12), (3, 3))
    tensors[0].requires_grad_(False)
    assert_same(stacked(layer, tensors), layer, tensors)


@pytest.mark.parametrize("p", [0.1, 0.25, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(p):
    torch.manual_seed(0)
    dropped = kernels.dropout(torch.ones(2, 50, 20, 100).transpose(1, 3), p)
    assert float((dropped == 0).float().mean()) == pytest.approx(p, abs=0.005)
    assert float(dropped.max()) == pytest.approx(1 / (1 - p), rel=1e-3)
    assert not torch.equal(dropped[0], dropped[1])
