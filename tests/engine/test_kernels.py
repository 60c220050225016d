"""The tuned engine's rules against torch's own operations, one client at a time."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from fedsim.engine import engines  # noqa: F401  (engines registers the rules)
from fedsim.engine.stacked import kernels
from fedsim.engine.stacked.tensor import Stacked

pytest.importorskip("numba", reason="the CPU's kernels need Numba")
from fedsim.engine.stacked.cpu import dense, winograd

quick = settings(max_examples=25)
sides, paddings = st.integers(6, 13), st.tuples(*[st.sampled_from([0, 1, 1, 2, 7])] * 2)
wide = st.sampled_from([16, 48])


def operands(clients, batch, inputs, outputs, size, window):
    torch.manual_seed(0)
    shapes = (batch, inputs, *size), (outputs, inputs, *window), (outputs,)
    return [torch.randn(clients, *shape, requires_grad=True) for shape in shapes]


def assert_same(found, for_one, tensors, tolerance=1e-5, where=1):
    """The same values, and the same gradients from the values `where` it is true."""
    expected = torch.stack([for_one(*own) for own in zip(*tensors, strict=True)])
    assert found.shape == expected.shape
    grad, leaves = torch.randn_like(expected) * where, [tensor for tensor in tensors if tensor.requires_grad]
    results = [(value, *torch.autograd.grad(value, leaves, grad)) for value in (found, expected)]
    for ours, theirs in zip(*results, strict=True):
        # A lone sum, such as one bias's gradient, may cancel to nearly nothing.
        assert (ours - theirs).norm() <= tolerance * max(theirs.norm(), grad.norm())


def clear_winners(images):
    """The 2 x 2 blocks whose maximum, and its sign, no CPU's rounding can change."""
    first, second = images.unfold(-2, 2, 2).unfold(-2, 2, 2).flatten(-2).topk(2).values.unbind(-1)
    return (first - second > 0.01) & (first.abs() > 0.01)


def stacked(function, tensors):
    return function(*map(Stacked, tensors)).rows


@pytest.fixture(params=[1, 3], ids=["one_thread", "three_threads"], scope="module")
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@quick
@given(st.integers(1, 3), st.sampled_from([1, 5, 131]), st.tuples(sides, sides), paddings, wide, wide)
def test_winograd_is_a_convolution(threads, clients, batch, size, padding, inputs, outputs):
    tensors = operands(clients, batch, inputs, outputs, size, (3, 3))
    assert_same(winograd.conv3x3(*tensors, padding), lambda *own: F.conv2d(*own, padding=padding), tensors)


@settings(quick, max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.integers(1, 3),
    st.sampled_from([1, 4]),
    st.sampled_from([(1, 1), (3, 6), (6, 16), (20, 50), (3, 32), (16, 16), (32, 48), (17, 24)]),
    st.tuples(st.integers(6, 19), st.integers(6, 19)),
    st.sampled_from([(1, 1), (3, 3), (3, 3), (5, 5), (2, 5)]),
    paddings,
    st.sampled_from([F.relu, torch.clone]),
    st.sampled_from([(), (0,), (1,), (0, 2)]),
    st.booleans(),
)
def test_a_pooled_convolution_is_a_convolution_and_a_pool(
    threads, cpu_kernels, clients, batch, channels, size, window, padding, then, frozen, biased
):
    def layer(images, kernel, bias=None):
        return then(F.max_pool2d(F.conv2d(images, kernel, bias, padding=padding), 2))

    tensors = operands(clients, batch, *channels, size, window)
    for place in frozen:
        tensors[place].requires_grad_(False)
    tensors = tensors[: 2 + biased]
    whole = torch.stack([F.conv2d(*own, padding=padding) for own in zip(*tensors, strict=True)])
    assert_same(stacked(layer, tensors), layer, tensors, where=clear_winners(whole))
    with torch.no_grad():
        expected = then(torch.stack([F.max_pool2d(own, 2) for own in whole]))
        torch.testing.assert_close(stacked(layer, tensors), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("channels", [(3, 5), (16, 16)])
@pytest.mark.parametrize(("size", "padding"), [((1, 1), (2, 2)), ((4, 5), (0, 0)), ((1, 9), (5, 0))])
def test_frozen_weights_and_tiny_expanded_images(cpu_kernels, threads, channels, size, padding):
    images, kernel, bias = operands(3, 1, *channels, size, (3, 3))

    def layer(images):
        whole = F.conv2d(images.expand(40, -1, -1, -1), kernel[0].detach(), bias[0].detach(), padding=padding)
        return F.max_pool2d(whole, 2) + whole.mean((2, 3), keepdim=True)

    assert_same(stacked(layer, [images]), layer, [images])


@pytest.mark.parametrize("outputs", [6, 16, 20])
def test_a_pass_without_a_gradient_reads_images_in_any_memory_order(cpu_kernels, threads, outputs):
    def layer(*own):
        return F.max_pool2d(F.conv2d(*own), 2)

    images, kernel, bias = operands(2, 3, 4, outputs, (14, 23), (3, 2))
    channels_last = images.movedim(2, 4).contiguous().movedim(4, 2)
    for view in (channels_last, images.mT, images[..., 3:, 1::2], images[:, :, 1:2].expand_as(images)):
        expected = stacked(layer, [view, kernel, bias])
        with torch.no_grad():
            assert torch.equal(stacked(layer, [view, kernel, bias]), expected)


def test_a_second_pass_on_a_batch_sees_a_change_to_it_and_its_own_padding(cpu_kernels):
    tensors = operands(2, 3, 3, 6, (8, 8), (3, 3))
    images = tensors[0].requires_grad_(False)
    for factor, padding in [(2, 0), (3, 0), (None, 1)]:

        def layer(*own, padding=padding):
            return F.max_pool2d(F.conv2d(*own, padding=padding), 2)

        if factor:
            images *= factor
        assert_same(stacked(layer, tensors), layer, tensors)


def test_numpys_numbers_serve_as_settings(cpu_kernels):
    def layer(*own):
        return F.max_pool2d(F.conv2d(*own, padding=(np.int32(1), np.int32(1))), 2)

    tensors = operands(2, 6, 3, 6, (10, 14), (3, 3))
    assert_same(stacked(layer, tensors), layer, tensors)
    assert kernels.dropout(torch.ones(99), np.float32(0.5)).unique().tolist() == [0, 2]


def relu_then_pool(*own):
    return F.max_pool2d(F.relu(F.conv2d(*own), inplace=True), 2, 2)


def test_the_first_of_equals_gets_the_gradient(cpu_kernels):
    images, *rest = operands(2, 2, 3, 6, (8, 8), (3, 3))
    # Whole numbers add up to the same in any order.
    tensors = [whole.detach().round().requires_grad_() for whole in (torch.ones_like(images), *rest)]
    assert_same(stacked(relu_then_pool, tensors), relu_then_pool, tensors)


@pytest.mark.parametrize("place", [(0, 0), (0, 7), (7, 0), (7, 7)])
def test_a_pool_hides_no_nan(cpu_kernels, place):
    images, *rest = (tensor.detach() for tensor in operands(1, 1, 3, 6, (8, 8), (3, 3)))
    images[0, 0, 0][place] = torch.nan
    expected = relu_then_pool(images[0], *(tensor[0] for tensor in rest))
    assert expected.isnan().any()
    assert torch.equal(stacked(relu_then_pool, [images, *rest])[0].isnan(), expected.isnan())


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("size", [(8, 8), (7, 10), (10, 5)])
def test_a_pool_without_a_gradient_has_the_same_bits(cpu_kernels, size, bf16):
    tensors = operands(2, 3, 16, 24, size, (3, 3))
    tensors[0].data[0, 0, 0, 0, 0] = torch.nan
    with torch.autocast("cpu", torch.bfloat16, bf16):
        expected = stacked(relu_then_pool, tensors)
        found = stacked(relu_then_pool, [tensor.detach() for tensor in tensors])
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)


@pytest.mark.parametrize("channels", [(3, 6), (16, 32)])
def test_a_pooled_convolution_runs_under_bf16(cpu_kernels, channels):
    def layer(images, kernel, bias):
        return F.max_pool2d(F.conv2d(images.bfloat16().float(), kernel, bias), 2).relu().float()

    tensors = operands(2, 4, *channels, (12, 12), (3, 3))
    with torch.autocast("cpu", torch.bfloat16):
        found = stacked(layer, tensors)
    # Rounding moves a few maxima, and with them their gradients.
    assert_same(found, layer, tensors, 0.15)


@quick
@given(st.integers(1, 2), st.integers(1, 12), st.integers(1, 12), st.sampled_from([1, 79, 80, 333, 7001]))
def test_the_sparse_product_is_a_product(threads, clients, rows, depth, width):
    torch.manual_seed(0)
    left, right = torch.randn(clients, depth, rows).relu().mT, torch.randn(clients, depth, width)
    target = torch.randn(clients, rows, width)
    expected = torch.baddbmm(target, left, right)
    torch.testing.assert_close(dense.add_product(target, left, right), expected)


def test_a_wide_dense_layer_behind_dropout_has_its_gradients(cpu_kernels):
    torch.manual_seed(0)
    tensors = [torch.randn(2, *shape, requires_grad=True) for shape in ((5, 4100), (64, 4100))]
    kept = torch.rand(5, 64) < 0.2
    assert_same(
        stacked(lambda *own: F.linear(*own) * kept, tensors), lambda *own: F.linear(*own) * kept, tensors
    )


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


def changed_in_place_later(*own):
    value = F.conv2d(*own, padding=1)
    kept = value.relu()
    value += 1
    return F.max_pool2d(value, 2) + F.max_pool2d(kept, 2)


@pytest.mark.parametrize(
    "layer",
    [
        relu_then_pool,
        used_twice,
        first_needed_without_grad,
        computed_without_grad,
        changed_in_place_later,
        lambda *own: F.max_pool2d(F.conv2d(*own), 2, ceil_mode=True),
        lambda *own: F.max_pool2d(F.conv2d(*own), 3, stride=2, padding=1),
        lambda *own: F.max_pool2d(F.conv2d(*own, stride=2, dilation=2), 2),
        lambda *own: F.conv2d(*own, stride=[1], padding=[1]).flatten(1),
    ],
)
@pytest.mark.parametrize("channels", [(3, 6), (16, 16)])
def test_work_that_is_put_off_changes_nothing(cpu_kernels, layer, channels):
    tensors = operands(2, 6, *channels, (10, 14), (3, 3))
    assert_same(stacked(layer, tensors), layer, tensors)


def in_fp32_and_needed_in_bf16(*own):
    with torch.autocast("cpu", enabled=False):
        value = F.conv2d(*own)
    return F.max_pool2d(value, 2)


def in_bf16_and_needed_in_fp32(images, *rest):
    value = F.conv2d(images.bfloat16(), *rest)
    with torch.autocast("cpu", enabled=False):
        return value.float()


@pytest.mark.parametrize(
    ("layer", "tolerance"), [(in_fp32_and_needed_in_bf16, 1e-5), (in_bf16_and_needed_in_fp32, 1e-2)]
)
def test_a_convolution_keeps_the_precision_that_it_was_called_in(cpu_kernels, layer, tolerance):
    under_bf16 = torch.autocast("cpu", torch.bfloat16)
    tensors = operands(2, 1, 16, 16, (10, 14), (3, 3))
    assert_same(under_bf16(stacked)(layer, tensors), under_bf16(layer), tensors, tolerance)


@pytest.mark.parametrize("p", [0.1, 0.25, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(cpu_kernels, p):
    torch.manual_seed(0)
    dropped = kernels.dropout(torch.ones(2, 50, 20, 100).transpose(1, 3), p)
    assert float((dropped == 0).float().mean()) == pytest.approx(p, abs=0.005)
    assert float(dropped.max()) == pytest.approx(1 / (1 - p), rel=1e-3)
    assert not torch.equal(dropped[0], dropped[1])


def test_dropouts_gradient_has_the_same_mask_in_any_memory_order(threads):
    values = torch.ones(3, 5, 7, 11).permute(2, 0, 3, 1).requires_grad_()
    dropped = kernels.dropout(values, 0.5)
    assert torch.equal(torch.autograd.grad(dropped, values, torch.ones(values.shape))[0], dropped)


def test_dropout_masks_are_unrelated_to_each_other_and_to_their_shifts():
    torch.manual_seed(0)
    first, second = (kernels.dropout(torch.ones(2**18), 0.5) - 1 for _ in range(2))
    spectrum = torch.fft.rfft(first)
    for other in (first, second):
        correlations = torch.fft.irfft(spectrum * torch.fft.rfft(other).conj()) / 2**9
        assert correlations[int(other is first) :].abs().max() < 6
