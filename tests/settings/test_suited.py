"""The defaults that follow from the data and the model."""

import numpy as np
import pytest
from running import write_blobs

from fedsim.errors import BadInput
from fedsim.experiment.experiment import build_experiment
from fedsim.settings.run import resolve


@pytest.fixture
def settle(tmp_path):
    write_blobs(tmp_path / "table.npz")
    (tmp_path / "input.txt").write_text("To be, or not to be. " * 200)
    x = np.random.default_rng(0).normal(size=(40, 3))
    np.savez(tmp_path / "prices.npz", x_train=x, y_train=x.sum(1), x_test=x, y_test=x.sum(1))

    def settled(name, stored=None, **flags):
        scratch = tmp_path / f"scratch{len(list(tmp_path.iterdir()))}"
        scratch.mkdir()
        settings = resolve({"dataset": str(tmp_path / name)} | flags, stored)
        return build_experiment(settings, scratch).settings.flat()

    return settled


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("table.npz", {}, ("mlp", "sgd", 0.1, None)),
        ("prices.npz", {}, ("mlp", "sgd", 0.1, 1)),
        ("prices.npz", {"algo": "fedavgm"}, ("mlp", "sgd", 0.02, 1)),
        ("input.txt", {}, ("gpt", "adamw", 1e-3, 1)),
        ("input.txt", {"model": "lstm"}, ("lstm", "adamw", 3e-3, 1)),
        ("input.txt", {"algo": "scaffold"}, ("gpt", "sgd", 0.1, 1)),
        ("input.txt", {"algo": "ditto"}, ("gpt", "sgd", 0.1, 1)),
        ("input.txt", {"optimizer": "muon"}, ("gpt", "muon", 0.02, 1)),
        ("input.txt", {"lr": 0.1, "clip_grad": 0}, ("gpt", "adamw", 0.1, 0)),
    ],
)
def test_defaults_suit_the_data_and_hold_when_the_run_is_resumed(settle, name, flags, expected):
    values = settle(name, **flags)
    assert tuple(values.get(key) for key in ("model", "optimizer", "lr", "clip_grad")) == expected
    assert settle(name, stored=values) == values


def test_a_size_applies_to_the_default_model(settle):
    assert settle("input.txt", model_layers=2)["model_layers"] == 2
    with pytest.raises(BadInput, match="--model-layers is only for"):
        settle("table.npz", model_layers=2)
