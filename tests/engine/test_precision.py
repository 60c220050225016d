"""bf16 is used only where it is seen to be harmless. These tests need no bf16 instructions."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from choosing import Chosen, table
from rig import images
from running import small, weights
from torch import nn

import fedsim
from fedsim.engine.checks.compare import BF16, FP32, first_difference
from fedsim.engine.checks.reference import StepShape
from fedsim.engine.engines import Plain, Tuned
from fedsim.errors import BadInput
from fedsim.startup.choice import engine_choice

RANDOM = np.random.default_rng(0)
USUAL = RANDOM.normal(size=(400, 6))


@pytest.fixture(autouse=True)
def hardware_with_bf16(monkeypatch):
    monkeypatch.setattr(engine_choice, "has_bf16", lambda device: True)


def normed(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, classes))


def adds_an_offset(shape, classes):
    model = nn.Sequential(nn.Linear(shape[0], 16), nn.Linear(16, 16), nn.Linear(16, classes))
    nn.init.constant_(model[0].bias, 300)
    return model


def strides_on_one_pixel(shape, classes):
    layers = [nn.Conv2d(width, 16, 3, 2, 1) for width in (3, 16, 16, 16)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, classes))


@pytest.mark.parametrize("model", ["lenet", "cnn", "cnn2", "mlp"])
def test_built_in_models_get_bf16_on_images(tmp_path, model):
    rig = Chosen(tmp_path, model, images(tmp_path), precision="auto")
    assert (rig.engine.name, rig.engine.bf16, rig.notes) == ("tuned", True, [])


@pytest.mark.parametrize(
    ("model", "x", "reason"),
    [
        (normed, USUAL, None),
        (normed, np.c_[USUAL, RANDOM.uniform(40.6, 40.9, 400)], "differences in feature 6"),
        (normed, np.c_[USUAL, USUAL[:, 0] + RANDOM.normal(0, 1e-3, 400)], "between some features"),
        (adds_an_offset, USUAL, "differences between samples' scores"),
        (lambda *given: normed(*given).append(nn.Sigmoid()), USUAL, "probabilities"),
    ],
    ids=["usual", "a latitude", "two prices", "offset", "sigmoid"],
)
def test_auto_keeps_the_engine_and_falls_back_to_fp32(tmp_path, model, x, reason):
    rig = Chosen(tmp_path, model, table(tmp_path, x), precision="auto", batch_size=16)
    assert (rig.engine.name, rig.engine.bf16) == ("tuned", reason is None)
    assert reason is None or reason in rig.notes[-1]


def test_token_ids_are_not_taken_for_numbers_that_bf16_would_round(tmp_path):
    def embeds(vocab_size, num_classes):
        return nn.Sequential(nn.Embedding(vocab_size, 8), nn.Linear(8, num_classes))

    # bf16 has only every second whole number from 256 on.
    tokens = np.random.default_rng(0).integers(300, 306, (64, 5))
    rig = Chosen(tmp_path, embeds, table(tmp_path, tokens[:, :-1], tokens[:, 1:]), precision="auto")
    assert rig.engine.bf16, rig.notes


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_no_engine_trains_on_a_faulty_kernel(tmp_path, engine):
    given = tmp_path, strides_on_one_pixel, images(tmp_path, side=8)
    assert not Chosen(*given, precision="auto", engine=engine).engine.bf16
    with pytest.raises(BadInput, match=r"--precision bf16 cannot be used: .* stride .* leave out"):
        Chosen(*given, precision="bf16", engine=engine)


@pytest.mark.parametrize("limits", [FP32, BF16])
@pytest.mark.parametrize("factor", [0, 0.5, 2, -1, float("nan")])
def test_any_one_wrong_gradient_is_beyond_the_limits(tmp_path, limits, factor):
    right = (
        Chosen(tmp_path, "cnn", images(tmp_path), engine="plain").reference.steps(StepShape(4, 1))[0].result
    )
    assert first_difference(right, right, limits) is None
    for name, grad in right.gradients.items():
        wrong = replace(right, gradients=right.gradients | {name: grad * factor})
        assert f"the gradient of {name} is" in first_difference(wrong, right, limits)


@pytest.mark.parametrize("kind", [Plain, Tuned])
def test_bf16_follows_fp32_in_each_tensor_and_keeps_fp32_weights(tmp_path, cpu_kernels, kind):
    """Without ReLUs to flip, the two differ by rounding alone."""

    def smooth(shape, classes):
        layers = nn.Conv2d(3, 16, 3), nn.Tanh(), nn.AvgPool2d(2), nn.Conv2d(16, 16, 3, bias=False)
        return nn.Sequential(*layers, nn.BatchNorm2d(16), nn.Flatten(), nn.Linear(400, classes))

    rig = Chosen(tmp_path, smooth, images(tmp_path, sizes=(4, 4)))
    rounded = rig.train(kind, 2 if kind is Tuned else 1, bf16=True)["weights"]
    exact, start = rig.train(Plain, 1)["weights"], rig.start["weights"]
    assert rounded.dtype == torch.float32
    for slot in rig.layout.slots["weights"]:
        error = slot.view(rounded - exact).norm() / slot.view(exact - start).norm()
        # A bias's gradient is a sum in which most terms cancel.
        assert 0 < error < (0.1 if "bias" in slot.names[0] else 0.02), slot.names


def test_a_run_in_forced_bf16_is_near_one_in_fp32(tmp_path):
    settings = small(tmp_path, algo="fedavg", model="mlp", engine=None, workers=1, rounds=3, quiet=True)
    rounded, exact = (
        fedsim.run(**settings | {"precision": name, "out": tmp_path / name}) for name in ("bf16", "fp32")
    )
    assert (rounded.info["precision"], rounded.info["engine"]) == ("bf16", "tuned")
    assert not torch.equal(weights(rounded.path), weights(exact.path))
    assert rounded.columns()["train_loss"][1:] == pytest.approx(exact.columns()["train_loss"][1:], rel=0.02)


@pytest.mark.parametrize(("engine", "precision"), [("plain", "bf16"), ("tuned", "fp32")])
def test_a_resumed_run_keeps_its_engine_and_precision(tmp_path, engine, precision):
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "engine": engine, "precision": precision}))
    chosen = Chosen(tmp_path, "mlp", resume=True, precision="auto").engine
    assert (chosen.name, chosen.bf16) == (engine, precision == "bf16")
