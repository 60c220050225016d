"""Each client's row moves as its own model would under torch's optimizers."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from fedsim.engine.muon import hidden_matrices, orthogonalise
from fedsim.engine.optimizer import RowOptimizer
from fedsim.errors import BadInput
from fedsim.experiment.plan import Plan
from fedsim.models import catalog
from fedsim.models.samples import Samples
from fedsim.models.settings import SizeSettings
from fedsim.settings.groups import OptimizerSettings, RateSettings, RoundSettings
from fedsim.settings.run import resolve
from fedsim.state.layout import Layout

RATES = [0.01, 0.03]
HIDDEN = ["1.weight", "2.weight", "3.weight", "5.weight"]


def layout_of(model):
    return Layout(model, personal=lambda module: False)


def layers(convolution=False):
    torch.manual_seed(0)
    middle = nn.Conv2d(3, 5, 2) if convolution else nn.Linear(3, 5)
    parts = [nn.Embedding(7, 4), nn.Linear(4, 9), nn.Linear(9, 4), nn.Linear(4, 9), nn.LayerNorm(9), middle]
    return nn.Sequential(*parts, nn.Linear(5, 2)).double()


def train_both(model, settings, optimizers_for, idle=()):
    """Each client's change after some random gradients: from the rows, and from torch's optimizers."""
    layout = layout_of(model)
    start = layout.read()["weights"]
    x = start.repeat(len(RATES), 1)
    ours = RowOptimizer(OptimizerSettings(**settings), layout)
    state = {key: zeros.clone() for key, zeros in ours.initial_state(x).items()}
    copies = [copy.deepcopy(model) for _ in RATES]
    theirs = [optimizers_for(each, rate) for each, rate in zip(copies, RATES, strict=True)]
    slots = layout.slots["weights"]
    for _ in range(4):
        grad = torch.randn_like(x)
        for client, each in enumerate(copies):
            for slot, weight in zip(slots, each.parameters(), strict=True):
                weight.grad = None if slot.names[0] in idle else slot.view(grad)[client].contiguous().clone()
            for optimizer in theirs[client]:
                optimizer.step()
        untouched = [slot.span for slot in slots if slot.names[0] in idle]
        ours.step(x, grad, state, torch.tensor(RATES, dtype=x.dtype)[:, None], untouched)
    return x - start, torch.cat([layout_of(each).read()["weights"] for each in copies]) - start


def groups(weights):
    weights = list(weights)
    vectors = [weight for weight in weights if weight.ndim < 2]
    return [{"params": [each for each in weights if each.ndim >= 2]}, {"params": vectors, "weight_decay": 0}]


@pytest.mark.parametrize("long_row", [50_000, 1], ids=["short rows", "fused"])
def test_adamw_with_its_betas_and_no_decay_on_vectors(monkeypatch, long_row):
    monkeypatch.setattr("fedsim.engine.optimizer._LONG_ROW", long_row)
    settings = {"momentum": 0.8, "adam_beta2": 0.95, "weight_decay": 0.3, "decay_vectors": False}

    def adamw(model, rate):
        return [torch.optim.AdamW(groups(model.parameters()), rate, betas=(0.8, 0.95), weight_decay=0.3)]

    torch.testing.assert_close(*train_both(layers(), settings | {"optimizer": "adamw"}, adamw, ["2.bias"]))


@pytest.mark.parametrize("width", [4, 300], ids=["short rows", "fused"])
def test_sgd_with_no_decay_on_vectors(width):
    def sgd(model, rate):
        return [torch.optim.SGD(groups(model.parameters()), rate, 0.9, nesterov=True, weight_decay=0.3)]

    model = nn.Linear(width, width).double()
    torch.testing.assert_close(*train_both(model, {"weight_decay": 0.3, "decay_vectors": False}, sgd))


class MuonBySvd(torch.optim.Optimizer):
    """The iteration is a polynomial in each singular value, and leaves the singular vectors alone."""

    def __init__(self, weights, lr, weight_decay, nesterov):
        super().__init__(weights, {})
        self.lr, self.decay, self.nesterov = lr, weight_decay, nesterov

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is None:
                continue
            momentum = self.state[weight]["m"] = 0.95 * self.state[weight].get("m", 0) + 0.05 * weight.grad
            direction = 0.05 * weight.grad + 0.95 * momentum if self.nesterov else momentum
            left, values, right = torch.linalg.svd(direction.flatten(1), full_matrices=False)
            values = values / (values.norm() + 1e-7)
            for _ in range(5):
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            scale = max(1, len(left) / right.shape[1]) ** 0.5
            weight -= self.lr * (self.decay * weight + scale * ((left * values) @ right).view(weight.shape))


def beside_adamw(muon, nesterov):
    def optimizers(model, rate):
        hidden = [model.get_parameter(name) for name in HIDDEN]
        others = [weight for name, weight in model.named_parameters() if name not in HIDDEN]
        return [
            muon(hidden, lr=rate, weight_decay=0.3, nesterov=nesterov),
            torch.optim.AdamW(others, 0.05 * rate, weight_decay=0.3),
        ]

    return optimizers


@pytest.mark.parametrize(("nesterov", "idle"), [(True, []), (False, ["3.weight", "2.weight", "6.bias"])])
def test_muon_equals_its_closed_form(nesterov, idle):
    settings = {"optimizer": "muon", "momentum": 0.95, "weight_decay": 0.3, "nesterov": nesterov}
    torch.testing.assert_close(*train_both(layers(True), settings, beside_adamw(MuonBySvd, nesterov), idle))


def test_muon_equals_torchs_but_for_its_bf16():
    settings = {"optimizer": "muon", "momentum": 0.95, "weight_decay": 0.3}
    found, expected = train_both(layers(), settings, beside_adamw(torch.optim.Muon, True))
    assert torch.dist(found, expected) < 0.03 * expected.norm()


def test_muons_step_ignores_the_gradients_scale_and_stays_finite_at_zero():
    matrix = torch.randn(64, 128)
    small, large, zero = orthogonalise(torch.stack([matrix, 1000 * matrix, 0 * matrix]))
    torch.testing.assert_close(small, large)
    assert not zero.any()


def test_muon_leaves_gpts_embeddings_to_adamw():
    model = catalog.build_for("gpt", Samples((8,), 5, "language", 5), 0, SizeSettings(model_layers=1))
    names = [slot.names[0].removeprefix("blocks.0.") for slot in hidden_matrices(layout_of(model))]
    assert names == ["attention.qkv.weight", "attention.out.weight", "up.weight", "down.weight"]


def test_muon_has_its_own_defaults_and_needs_a_hidden_matrix():
    settings = resolve({"algo": "diloco", "optimizer": "muon"})
    assert (settings.rate.lr, settings.optimizer.momentum) == (0.02, 0.95)
    with pytest.raises(BadInput, match="trains none; use --optimizer adamw"):
        RowOptimizer(settings.optimizer, layout_of(nn.Linear(3, 2)))


def test_the_cosine_ends_at_its_floor_as_torchs_does():
    rate = RateSettings(lr=1e-3, min_lr=1e-4, warmup_epochs=0)
    plan = Plan(RoundSettings(tau=20, rounds=1, epochs=None), rate, np.array([100]))
    optimizer = torch.optim.SGD([torch.zeros(1)], 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, eta_min=1e-4)
    for found in plan.rates(0, plan.steps)[:, 0]:
        assert found == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    with pytest.raises(BadInput, match="--min-lr 1 is above --lr"):
        RateSettings(min_lr=1)
