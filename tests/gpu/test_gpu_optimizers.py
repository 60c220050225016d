"""Muon, accumulation and frozen weights in CUDA graphs."""

import pytest
import torch
from running import weights, write_blobs
from torch import nn

import fedsim
from fedsim.experiment.experiment import build_experiment
from fedsim.experiment.placement import Share
from fedsim.settings.run import resolve
from fedsim.startup import preflight

pytestmark = pytest.mark.gpu


def narrow_base(in_features, num_classes):
    base = nn.Linear(16, 16).requires_grad_(False).bfloat16()
    return nn.Sequential(nn.Linear(in_features, 16), nn.Tanh(), base, nn.Linear(16, num_classes))


@pytest.mark.parametrize(
    "changes",
    [
        {"algo": "diloco", "model": "mlp", "optimizer": "muon", "decay_vectors": False, "micro_batch": 3},
        {"algo": "fedavg", "model": narrow_base},
    ],
    ids=["muon in micro-batches", "bf16 base"],
)
def test_steps_are_replayed_and_agree_with_the_cpu(tmp_path, changes):
    settings = {"dataset": write_blobs(tmp_path / "blobs.npz"), "rounds": 2, "tau": 3, "batch_size": 8}
    settings |= {"workers": 1, "precision": "fp32", "lr": 0.003} | changes
    found = fedsim.run(out=tmp_path / "cuda", device="cuda", **settings)
    expected = fedsim.run(out=tmp_path / "cpu", device="cpu", engine="plain", **settings)
    assert found.info["engine"] == "tuned"
    assert found.info["steps"]["replayed"] > 0
    torch.testing.assert_close(weights(found.path), weights(expected.path), atol=1e-4, rtol=1e-3)


def test_a_large_base_is_tried_out_on_the_gpu(tmp_path, monkeypatch):
    devices = set()

    def watched(in_features, num_classes):
        model = narrow_base(in_features, num_classes)
        model.register_forward_pre_hook(lambda module, inputs: devices.add(inputs[0].device.type))
        return model

    monkeypatch.setattr(preflight, "_LARGE_BASE", 100)
    settings = resolve({"dataset": write_blobs(tmp_path / "blobs.npz"), "model": watched, "device": "cuda"})
    found = preflight.run_preflight(build_experiment(settings, tmp_path), Share())
    assert found.model_facts.frozen_bytes == 16 * 16 * 2 + 16 * 4
    assert devices == {"cuda"}
