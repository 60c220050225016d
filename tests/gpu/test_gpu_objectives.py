"""Steps with a loss of their own, or with further passes, are replayed as CUDA graphs."""

import pytest
import torch
from running import weights

import fedsim

pytestmark = pytest.mark.gpu

SHORT = {"dataset": "synthetic", "train_samples": 100, "test_samples": 20, "model": "lenet", "workers": 1}
SHORT |= {"partition": "dirichlet:1", "clients": 4, "cohort": 3, "rounds": 4, "local_epochs": 1}
SHORT |= {"batch_size": 8, "lr": 0.01, "precision": "fp32"}


@pytest.mark.parametrize(
    "changes",
    [
        {"algo": "moon", "model": "cnn", "lr": 0.001},
        {"algo": "fedsam", "adaptive": True},
        {"algo": "ditto", "momentum": 0, "weight_decay": 0},
        {"algo": "fedlc"},
        {"algo": "fedproto"},
    ],
    ids=lambda changes: changes["algo"],
)
def test_steps_are_replayed_and_agree_with_the_cpu(tmp_path, capsys, changes):
    found = fedsim.run(**SHORT | changes, device="cuda", out=tmp_path / "cuda")
    assert "without CUDA graphs" not in capsys.readouterr().out
    assert found.info["steps"]["replayed"] > 0
    expected = fedsim.run(**SHORT | changes, device="cpu", engine="plain", out=tmp_path / "cpu")
    torch.testing.assert_close(weights(found.path), weights(expected.path), atol=1e-3, rtol=1e-3)
