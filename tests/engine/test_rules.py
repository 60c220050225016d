"""Each rule against ordinary PyTorch in float64, one client at a time: values and gradients."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedsim.adapter.repeatable import NoDropout
from fedsim.engine.stacked import attention, recurrent, rules, tensor, tokens  # noqa: F401  (it registers the rules)
from fedsim.engine.stacked.tensor import Stacked
from fedsim.util.tensors import tree_leaves

attend = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def seeded_with_gradients():
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(0)
        yield


@pytest.fixture
def no_vmap(monkeypatch):
    monkeypatch.setattr(tensor, "_mapped", lambda function, *_: pytest.fail(f"{function} went through vmap"))


def constant(*shape):
    """The same for every client and every call."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).view(shape).sin()


def assert_serves(function, shapes, clients, dtype=torch.float64, tolerance=1e-10):
    """`function` of one tensor of each shape gives the same on stacked values as for each client alone."""
    rows = [torch.randn(clients, *shape, dtype=dtype, requires_grad=True) for shape in shapes]
    found = [value.rows for value in tree_leaves(function(*map(Stacked, rows))) if value is not None]
    each = [tree_leaves(function(*(values[client] for values in rows))) for client in range(clients)]
    expected = [torch.stack(values) for values in zip(*each, strict=True) if values[0] is not None]
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    weights = [torch.randn(values.shape, dtype=dtype) for values in expected]
    grads = []
    for outputs in (found, expected):
        total = sum((values * weight).sum() for values, weight in zip(outputs, weights, strict=True))
        grads.append(torch.autograd.grad(total, rows, allow_unused=True, materialize_grads=True))
    torch.testing.assert_close(*grads, rtol=tolerance, atol=tolerance)


X = (3, 4, 6)
HEADS = (2, 4, 5, 3)
CALLS = {
    "arithmetic": (lambda x, y: (1 - x) * y / (2 + y**2) - 3 / x.exp() + -x, [X, (6,)]),
    "with a constant": (lambda x: (constant(2, *X) * x, x + constant(4, 1), constant(6) - x), [X]),
    "sum of unlike shapes": (lambda x, y: (x + y, y + x, 0.5 + x, torch.add(x, y, alpha=2)), [X, (4, 1)]),
    "activations": (lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), x.tanh()), [X]),
    "choices": (lambda x, y: (torch.where((x > 0) & ~(y < 0), x, y), x.masked_fill(y > 0, 2)), [X, (6,)]),
    "casts": (lambda x: (x.float().double(), x.to(x), x * constant(6).float().type_as(x)), [X]),
    "views": (lambda x: (x.view(-1, 2), x.reshape((6, 12)), x.flatten(1), x.unflatten(-1, (2, 3))), [X]),
    "axes": (lambda x: (x.transpose(0, -1).contiguous(), x.permute(2, 0, -2), x.permute([1, 0, 2])), [X]),
    "new axes": (lambda x: (x.unsqueeze(0).squeeze(0), x.unsqueeze(-4), x[:1].expand(2, 5, -1, -1)), [X]),
    "indices": (lambda x: (x[0], x[:, -1], x[..., ::2], x[None, 1:, None], x.select(1, 2)), [X]),
    "parts": (lambda x: (x.unbind(0), x.chunk(3, dim=-1), x.split([1, 3], 1), torch.split(x, 2, 2)), [X]),
    "joins": (lambda x: (torch.cat([x, constant(*X)], -1), torch.cat((x, x)), torch.stack([x, x], 3)), [X]),
    "sums": (lambda x: (x.sum(0), x.mean(-1, keepdim=True), x.cumsum(1), F.softmax(x, dim=0)), [X]),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (4, 6), w, b), [X, (4, 6), (4, 6)]),
    "layer norm, no bias": (lambda x, w: (F.layer_norm(x, [6], w), F.layer_norm(x, [6])), [X, (6,)]),
    "frozen layer norm": (lambda x, b: F.layer_norm(x, [6], constant(6), b), [X, (6,)]),
    "RMS norm": (lambda x, w: (F.rms_norm(x, [6], w), F.rms_norm(x, [6], constant(6), 0.1)), [X, (6,)]),
    "linear": (lambda x, w, b: (F.linear(x, w, b), F.linear(x[0, 0], w)), [X, (5, 6), (5,)]),
    "frozen linear": (
        lambda x, b: [F.linear(x, constant(5, 6), bias) for bias in (b, constant(5))],
        [X, (5,)],
    ),
    "Conv1D": (lambda x, w, b: torch.addmm(b, x, w), [(4, 6), (6, 5), (5,)]),
    "frozen Conv1D": (lambda x: torch.addmm(constant(5), x, constant(6, 5)), [(4, 6)]),
    "matmul": (
        lambda x, y, w: (x @ y, x @ w, x[0] @ w, x[0] @ y, x @ constant(6, 2)),
        [X, (3, 6, 2), (6, 5)],
    ),
    "matmul on the right": (lambda x: (constant(2, 1, 5, 4) @ x, torch.bmm(constant(3, 5, 4), x)), [X]),
    "tied embedding": (lambda x, w: F.linear(F.embedding((x > 0).long() * 2, w, 2), w), [(3, 4), (5, 6)]),
    "positions": (lambda w: F.embedding(torch.arange(4), w), [(5, 6)]),
    "frozen embedding": (lambda x: F.embedding((x > 0).long(), constant(5, 6)) * x[..., None], [(3, 4)]),
    "frozen convolution": (
        lambda x: F.max_pool2d(F.conv2d(x, constant(4, 3, 3, 3), constant(4), padding=1), 2),
        [(2, 3, 6, 6)],
    ),
    "attention": (lambda q, k, v: (attend(q, k, v), attend(q, k, v, is_causal=True, scale=2)), [HEADS] * 3),
    "attention to more keys": (lambda q, k: attend(q, k, k, is_causal=True), [HEADS, (2, 4, 7, 3)]),
    "attention without heads": (lambda q, m: attend(q, q, q, m), [(2, 5, 3), (5, 5)]),
    "shared keys": (lambda q: attend(q, constant(*HEADS), constant(*HEADS), constant(5, 5) > 0), [HEADS]),
    "learnt mask": (lambda q, m: attend(q, q, q, attn_mask=m), [HEADS, (4, 5, 5)]),
    "queries that see nothing": (lambda q, m: attend(q, q, q, m > 1), [HEADS, (2, 1, 5, 5)]),
    "grouped queries": (lambda q, k: attend(q, k, k * 2, enable_gqa=True), [HEADS, (2, 2, 5, 3)]),
}


@pytest.mark.parametrize("clients", [1, 3])
@pytest.mark.parametrize("name", CALLS)
def test_a_rule_equals_pytorch(no_vmap, name, clients):
    assert_serves(*CALLS[name], clients)


@pytest.mark.parametrize(
    "name", [name for name, (_, shapes) in CALLS.items() if shapes[0] in (HEADS, (2, 5, 3))]
)
def test_attention_to_many_keys_equals_pytorch(no_vmap, monkeypatch, name):
    monkeypatch.setattr(attention, "_MOST_KEYS", 0)
    assert_serves(*CALLS[name], clients=3)


LEFT_TO_VMAP = {
    "a lone number": (lambda x, y: (x.float() * y).double(), [X, ()]),
    "all axes": (lambda x: (x.sum(), x[:1].squeeze(), x.mean((0, 1)), x[:1, :1].squeeze(0, 1)), [X]),
    "tensor indices": (lambda x: (x[torch.arange(3), x[:, :, 0].argmax(1)], x[[0, 2]], x[True]), [X]),
    "a table": (lambda x: constant(2, 6)[(x > 0).long()] * x[..., None], [(3, 4)]),
    "vectors": (lambda x, v: (x @ v, v @ v), [X, (6,)]),
}


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("name", LEFT_TO_VMAP)
def test_other_forms_of_those_calls_equal_pytorch(name):
    assert_serves(*LEFT_TO_VMAP[name], clients=3, tolerance=1e-6)


def test_no_axis_reaches_the_clients():
    with pytest.raises(IndexError):
        Stacked(torch.ones(2, 3)).sum(-2)


@pytest.mark.parametrize("name", ["linear", "frozen linear", "Conv1D", "frozen Conv1D", "matmul"])
def test_products_in_fp32_equal_pytorch(monkeypatch, name):
    monkeypatch.setattr(tokens, "_LARGE_PRODUCT", 0)
    monkeypatch.setitem(globals(), "constant", lambda *shape, exact=constant: exact(*shape).float())
    assert_serves(*CALLS[name], clients=3, dtype=torch.float32, tolerance=1e-4)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 2)


def hidden_keys(x):
    """The first key of each sample stays."""
    return (x[..., 0] > 0) & (torch.arange(x.shape[1]) > 0)


CAUSAL = torch.ones(4, 4).triu(1).bool()
MODULES = {
    "self-attention": (lambda: nn.MultiheadAttention(6, 2, 0.5), lambda net, x: net(x, x, x)),
    "attention with masks": (
        lambda: nn.MultiheadAttention(6, 3, bias=False, batch_first=True),
        lambda net, x: net(x, x * 2, x, hidden_keys(x), attn_mask=CAUSAL, average_attn_weights=False),
    ),
    "attention with a mask for each head": (
        lambda: nn.MultiheadAttention(6, 2, kdim=2, vdim=3, batch_first=True),
        lambda net, x: net(x, x[..., :2], x[..., :3], attn_mask=constant(6, 4, 4), need_weights=False),
    ),
    "encoder": (encoder, lambda net, x: net(x, src_key_padding_mask=hidden_keys(x))),
    "causal encoder": (encoder, lambda net, x: net(x, CAUSAL)),
    "decoder": (lambda: nn.TransformerDecoderLayer(6, 2, 8, norm_first=True), lambda net, x: net(x, x[:2])),
    "LSTM": (lambda: nn.LSTM(6, 5, 2, batch_first=True, dropout=0.5), lambda net, x: net(x)),
    "LSTM both ways": (lambda: nn.LSTM(6, 5, 2, bias=False, bidirectional=True), lambda net, x: net(x)),
    "LSTM from a state": (lambda: nn.LSTM(6, 6), lambda net, x: net(x, (x[:1], x[1:2]))),
    "LSTM's last cell": (lambda: nn.LSTM(6, 5), lambda net, x: net(x[:, 0])[1][1]),
    "GRU": (lambda: nn.GRU(6, 5, 2, batch_first=True, bidirectional=True), lambda net, x: net(x)),
    "GRU from a state": (lambda: nn.GRU(6, 6, bias=False), lambda net, x: net(x, x[:1])),
}


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("name", MODULES)
def test_a_module_equals_pytorch(name, frozen):
    build, use = MODULES[name]
    net = build().double().requires_grad_(False)
    shapes = {} if frozen else {key: weight.shape for key, weight in net.named_parameters()}

    def function(x, *weights):
        for key, weight in zip(shapes, weights, strict=True):
            path, _, last = key.rpartition(".")
            net.get_submodule(path)._parameters[last] = weight
        return use(net, x)

    with NoDropout():
        assert_serves(function, [X, *shapes.values()], clients=2, tolerance=1e-8)


@pytest.mark.parametrize("name", [name for name in MODULES if "LSTM" in name])
def test_a_wide_lstm_equals_pytorch(monkeypatch, name):
    monkeypatch.setattr(recurrent, "_WIDE", 0)
    test_a_module_equals_pytorch(name, frozen=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_drops_weights_at_its_rate_and_differently_for_each_client(cpu_kernels, dtype):
    alike = Stacked(torch.zeros(2, 8, 4, 32, 32, dtype=dtype))
    weights = attend(alike, alike, torch.eye(32, dtype=dtype), dropout_p=0.5).rows
    assert weights.unique().tolist() == [0, 2 / 32]
    assert (weights == 0).float().mean() == pytest.approx(0.5, abs=0.01)
    assert (weights[0] == weights[1]).float().mean() == pytest.approx(0.5, abs=0.02)


class Products(TorchFunctionMode):
    """Records the shape of the weight in each product of ordinary tensors."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.bmm, F.conv2d, F.embedding):
            self.shapes.append(tuple(args[1].shape))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("expanded", [False, True], ids=["frozen", "one row for all"])
@pytest.mark.parametrize(
    ("function", "input", "shape", "in_product"),
    [
        (F.linear, constant(3, 2, 6), (5, 6), (1, 6, 5)),
        (F.conv2d, constant(3, 2, 4, 5, 5), (6, 4, 3, 3), (6, 4, 3, 3)),
        (F.embedding, torch.arange(6).view(3, 2), (7, 4), (7, 4)),
    ],
)
def test_clients_share_one_product_with_a_weight_that_they_share(
    function, input, shape, in_product, expanded
):
    weight = constant(*shape)
    with Products() as products:
        found = tensor.call(
            function, Stacked(input), Stacked(weight.expand(3, *shape)) if expanded else weight
        )
    assert products.shapes == [in_product]
    torch.testing.assert_close(found.rows, torch.stack([function(own, weight) for own in input]))
