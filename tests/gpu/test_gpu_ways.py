"""Choosing among the ways to run a wave by timing them, and graphs for the models that cannot be stacked."""

import os
import shutil

import numpy as np
import pytest
import torch
from running import small, weights
from standin.control import IS_ACTIVE
from torch import nn

import fedsim
from fedsim.startup.choice import timing

pytestmark = pytest.mark.gpu

ENGINES = {"grouped": "Tuned", "patches": "Patched", "streams": "SideBySide", "plain": "Plain"}


def rig_timer():
    """In a worker, make the engine that RIGGED_FASTEST names the fastest. A model's function calls this."""
    real = timing.Trials.seconds

    def seconds(trials, engine, wave):
        if type(engine).__name__ != os.environ["RIGGED_FASTEST"]:
            return 2.0
        return None if real(trials, engine, wave) is None else 1.0

    timing.Trials.seconds = seconds


def convnet(shape, classes):
    return nn.Sequential(nn.Conv2d(shape[0], 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, classes))


def rigged_convnet(shape, classes):
    rig_timer()
    return convnet(shape, classes)


def run(folder, **changes):
    usual = {"algo": "localsgd", "device": "cuda", "engine": None, "workers": 1, "schedule": "constant"}
    return fedsim.run(**small(folder, **usual | {"rounds": 3, "eval_every": 3} | changes))


def way_of(found):
    return torch.load(found.path / "checkpoint.pt")["way"], found.info["wave"]


@pytest.fixture
def pictures(tmp_path):
    x = np.random.default_rng(0).integers(256, size=(64, 4, 4, 3), dtype=np.uint8)
    y = np.arange(64) % 3
    np.savez(tmp_path / "pictures.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    return {"dataset": str(tmp_path / "pictures.npz"), "model": rigged_convnet}


@pytest.fixture
def favour(gpus, monkeypatch, untimed):
    monkeypatch.delenv("FEDSIM_TIMING")
    gpus.use(1)
    return lambda way: monkeypatch.setenv("RIGGED_FASTEST", ENGINES[way])


def forget():
    shutil.rmtree(os.environ["FEDSIM_STARTUP_CACHE"])


def test_a_rigged_timer_picks_each_way_in_turn_and_they_agree(tmp_path, pictures, favour):
    expected = run(tmp_path / "cpu", **pictures, device="cpu", engine="plain")
    for way in ENGINES:
        favour(way)
        forget()
        found = run(tmp_path / way, **pictures)
        assert way_of(found) == (way, 1 if way == "plain" else 4)
        assert found.info["engine"] == "tuned"
        assert found.info["steps"]["replayed"] == (16 if way == "plain" else 4)
        torch.testing.assert_close(weights(found.path), weights(expected.path), atol=1e-5, rtol=1e-4)


def test_unequal_clients_with_batch_norm_get_patches_but_no_streams(tmp_path, pictures, favour):
    def model(shape, classes):
        convolution, *rest = rigged_convnet(shape, classes)
        return nn.Sequential(convolution, nn.BatchNorm2d(4), *rest)

    settings = pictures | {"model": model, "algo": "fedavg", "tau": None, "local_epochs": 1, "batch_size": 6}
    favour("streams")
    assert way_of(run(tmp_path / "streams", **settings, rounds=1))[0] == "grouped"
    forget()
    favour("patches")
    found = run(tmp_path / "patches", **settings)
    assert way_of(found)[0] == "patches"
    expected = run(tmp_path / "cpu", **settings, device="cpu", engine="plain")
    torch.testing.assert_close(weights(found.path), weights(expected.path), atol=1e-4, rtol=1e-4)


def test_the_first_choice_holds_for_the_same_command_and_for_a_resume(tmp_path, pictures, favour):
    favour("patches")
    part = run(tmp_path / "part", **pictures, rounds=1)
    favour("plain")
    whole = run(tmp_path / "whole", **pictures)
    forget()
    resumed = fedsim.run(resume=part.path, rounds=3, workers=1, model=rigged_convnet)
    assert way_of(whole) == way_of(resumed) == ("patches", 4)
    assert torch.equal(weights(resumed.path), weights(whole.path))


def test_flags_still_force(tmp_path, pictures, favour):
    favour("plain")
    assert way_of(run(tmp_path / "wave", **pictures, rounds=1, wave=2)) == ("grouped", 2)
    assert way_of(run(tmp_path / "tuned", **pictures, rounds=1, engine="tuned")) == ("grouped", 4)
    assert way_of(run(tmp_path / "exact", **pictures, rounds=1, deterministic=True)) == ("grouped", 1)


def test_timing_leaves_no_trace_on_any_worker(tmp_path, pictures, favour, gpus):
    """This timer is the real one. The second run takes its result from the cache."""
    gpus.use(2)
    settings = pictures | {"model": convnet, "workers": 2, "algo": "scaffold"}
    timed, cached = (run(tmp_path / name, **settings) for name in ("timed", "cached"))
    assert way_of(timed) == way_of(cached)
    assert torch.equal(weights(timed.path), weights(cached.path))
    assert list(timed.metrics.bytes_down) == list(cached.metrics.bytes_down)


class Awkward(nn.Linear):
    """Its gradient hook keeps it from being stacked."""

    def __init__(self, shape, classes):
        super().__init__(shape[0], classes)
        self.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        rig_timer()


class Recurrent(nn.Module):
    dropout = 0.0

    def __init__(self, shape, classes):
        super().__init__()
        self.rnn = nn.RNN(4, classes, num_layers=2, dropout=self.dropout, batch_first=True)
        # The stand-in has none of cuDNN's recurrent kernels.
        torch.backends.cudnn.enabled = not IS_ACTIVE
        rig_timer()

    def forward(self, x):
        return self.rnn(x.view(len(x), 2, 4))[0][:, -1]


class RecurrentWithDropout(Recurrent):
    dropout = 1e-9


class Counts(Awkward):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.calls = 0

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        self.calls += 1
        return super().forward(x) / self.calls


class CachesAMask(Awkward):
    """An evaluation, on another batch size, replaces the mask that a graph was captured with."""

    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.mask = None

    def forward(self, x):
        if self.mask is None or self.mask.shape != x.shape:
            self.mask = torch.ones_like(x)
        return super().forward(x * self.mask)


@pytest.mark.parametrize(
    ("model", "way", "replays"),
    [
        (Awkward, "streams", True),
        (Recurrent, "streams", True),
        (RecurrentWithDropout, "plain", False),
        (Counts, "plain", False),
        (CachesAMask, "plain", True),
    ],
)
def test_a_model_that_cannot_be_stacked_is_replayed_rightly_or_not_at_all(
    tmp_path, favour, model, way, replays
):
    favour("streams")
    found = run(tmp_path / "cuda", model=model, eval_every=1)
    assert (way_of(found)[0], found.info["steps"]["replayed"] > 0) == (way, replays)
    assert found.info["engine"] == ("plain" if way == "plain" else "tuned")
    expected = run(tmp_path / "cpu", model=model, device="cpu", engine="plain")
    torch.testing.assert_close(weights(found.path), weights(expected.path), atol=1e-5, rtol=1e-4)
