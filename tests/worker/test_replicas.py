"""Every worker holds the same global model, or the run says that they do not."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from running import assert_same_run, small, weights
from torch import nn

import fedsim
from fedsim import Algorithm, BadInput, RunFailed


def run(folder, **changes):
    return fedsim.run(**small(folder, **{"algo": "fedavg", "quiet": True} | changes))


def unseeded(shape, classes):
    """Its generator is out of the reach of any seed."""
    model = nn.Sequential(nn.Linear(shape[0], 16).requires_grad_(False), nn.Linear(16, classes))
    for weight in model.parameters():
        weight.data.copy_(torch.tensor(np.random.default_rng().normal(0, 0.3, weight.shape)))
    return model


def test_workers_start_from_the_first_ones_weights_frozen_ones_too(tmp_path):
    # Each worker scores the clients' batches and a part of the test set with its own copy.
    random = np.random.default_rng(0)
    x, y = random.normal(size=(5000, 8)).astype("f"), random.integers(3, size=5000)
    np.savez(tmp_path / "data.npz", x_train=x[:100], y_train=y[:100], x_test=x, y_test=y)
    done = run(tmp_path, model=unseeded, dataset=str(tmp_path / "data.npz"), rounds=1)
    model = unseeded([8], 3)
    model.load_state_dict(torch.load(done.path / "model.pt"))
    loss = nn.functional.cross_entropy(model(torch.from_numpy(x)), torch.from_numpy(y))
    assert done.metrics.test_loss.iloc[-1] == pytest.approx(loss.item(), rel=1e-5)


def test_a_resume_refuses_other_frozen_weights(tmp_path):
    done = run(tmp_path, model=unseeded, rounds=1, schedule="constant", workers=1)
    with pytest.raises(BadInput, match="frozen weights are not those"):
        fedsim.run(resume=done.path, rounds=2, model=unseeded, quiet=True)


class Drifting(Algorithm):
    drift: float = 0.0

    def update(self, server, mean):
        rank = dist.get_rank() if dist.is_initialized() else 0
        server.x += mean["delta"] + self.drift * rank * server.x


def test_workers_that_part_end_the_run_with_the_cause(tmp_path):
    with pytest.raises(RunFailed, match=r"workers 0 and 1 differ by .* in the global model's weights"):
        run(tmp_path, algo=Drifting, drift=0.5)
    assert not (tmp_path / "run" / "model.pt").exists()


def test_copies_that_differ_by_rounding_go_on(tmp_path):
    rounded = run(tmp_path / "rounded", algo=Drifting, drift=1e-6, checkpoint_every=0)
    exact = run(tmp_path / "exact", algo=Drifting)
    torch.testing.assert_close(weights(rounded.path), weights(exact.path), rtol=1e-4, atol=1e-5)


def test_hooks_may_draw_from_python_and_numpy(tmp_path):
    class Noisy(Algorithm):
        def correct(self, clients, server):
            clients.grad += np.random.normal() + random.random()

        def update(self, server, mean):
            server.x += mean["delta"] + np.random.normal() + random.random()

    assert_same_run(*(run(tmp_path / name, algo=Noisy, rounds=3).path for name in "ab"))


def test_a_notebooks_function_may_set_torchs_back_ends(tmp_path):
    def model(shape, classes):
        torch.backends.cudnn.benchmark = True
        return nn.Linear(shape[0], classes)

    assert run(tmp_path, model=model, rounds=1, workers=1).status == "done"
