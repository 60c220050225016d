"""How many kernels a step takes, and how many graphs clients of unequal size need."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from running import PATIENCE, weights

import fedsim
from fedsim.engine.optimizer import RowOptimizer
from fedsim.settings.groups import OptimizerSettings

pytestmark = pytest.mark.gpu


def test_a_step_of_the_default_run_is_at_most_110_nodes_and_one_of_resnet_296(tmp_path, gpus):
    gpus.set(gpus=1)
    script = Path(__file__).with_name("capture_steps.py")
    subprocess.run([sys.executable, script, tmp_path], check=True, timeout=PATIENCE)
    default, resnet = (size for log in gpus.logs() for size in log.graph_sizes())
    # Below these, the convolutions and BatchNorms alone would not fit.
    assert 30 < default <= 110
    assert 150 < resnet <= 296


def test_long_rows_step_as_torchs_sgd_does_each_at_its_own_rate():
    torch.manual_seed(0)
    rule = {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}
    rates = [0.1, 0.3]
    expected = [torch.randn(2**22 + 1) for _ in rates]
    groups = [{"params": [row], "lr": rate} for row, rate in zip(expected, rates, strict=True)]
    theirs = torch.optim.SGD(groups, **rule)
    ours = RowOptimizer(OptimizerSettings(**rule))
    x = torch.stack(expected).cuda()
    state = {key: zeros.clone() for key, zeros in ours.initial_state(x).items()}
    grad = torch.randn(x.shape)
    expected[0].grad, expected[1].grad = grad
    for _ in range(2):
        ours.step(x, grad.cuda(), state, torch.tensor(rates).cuda()[:, None], untouched=[])
        theirs.step()
    torch.testing.assert_close(x.cpu(), torch.stack(expected))


def test_unequal_clients_under_batch_norm_replay_a_handful_of_graphs(tmp_path, gpus):
    gpus.use(1)
    random = np.random.default_rng(0)
    images = random.integers(256, size=(600, 4, 4, 3), dtype=np.uint8)
    labels = np.arange(600) % 10
    np.savez(tmp_path / "data.npz", x_train=images, y_train=labels, x_test=images[:10], y_test=labels[:10])
    settings = {"dataset": str(tmp_path / "data.npz"), "model": "cnn", "partition": "dirichlet:0.5"}
    settings |= {"algo": "fedavg", "clients": 100, "cohort": 50, "local_epochs": 1, "batch_size": 4}
    settings |= {"rounds": 9, "lr": 0.001, "precision": "fp32", "workers": 1}
    found = fedsim.run(**settings, engine="tuned", wave=4, out=tmp_path / "cuda")
    steps = found.info["steps"]
    assert steps["replayed"] >= 0.95 * steps["taken"]
    # Each graph's first two steps are eager.
    assert steps["taken"] - steps["replayed"] <= 2 * 6
    expected = fedsim.run(**settings, engine="plain", device="cpu", out=tmp_path / "cpu")
    torch.testing.assert_close(weights(found.path), weights(expected.path), atol=1e-4, rtol=1e-4)
    assert list(found.metrics.train_loss[1:]) == pytest.approx(
        list(expected.metrics.train_loss[1:]), rel=1e-4
    )
