"""`fedsim.sweep`, with classes, models and data that exist only in the caller's process."""

import numpy as np
import pytest
from running import assert_same_run
from torch import nn

import fedsim
from fedsim.sweeps import keywords, pool, request

pytestmark = pytest.mark.usefixtures("in_scratch")

SMALL = {"rounds": 2, "batch_size": 8, "device": "cpu", "workers": 1, "engine": "plain", "quiet": True}


def blobs(seed):
    x = np.random.default_rng(seed).normal(size=(120, 5)).astype("float32")
    y = (x[:, 0] > 0).astype("int64")
    return (x[:90], y[:90]), (x[90:], y[90:])


def points(**settings):
    return request.read(keywords.as_lists(settings))[1]


def test_ranges_tuples_arrays_and_tables_are_lists():
    found = points(algo=("fedavg", "fedprox"), seed=range(2), fedprox={"mu": np.array([0.1, 1])})
    assert [point.label for point in found] == [
        f"{run} seed={seed}" for seed in (0, 1) for run in ("fedavg", "fedprox mu=0.1", "fedprox mu=1")
    ]


def test_objects_of_one_name_make_a_run_each():
    models = [lambda width=width: nn.Linear(5, width) for width in (2, 3)]
    assert len(points(dataset=[blobs(0), blobs(1)], model=models)) == 4
    assert len(points(dataset=blobs(0), model=models[0])) == 1


def test_a_sweep_of_a_callers_objects_equals_its_single_runs_and_is_not_repeated(monkeypatch):
    class Damped(fedsim.Algorithm):
        gain: float = 1.0

        def update(self, server, mean):
            server.x += self.gain * mean["delta"]

    shared = {"dataset": blobs(0), "model": lambda: nn.Linear(5, 2), "val_fraction": 0.3, **SMALL}
    grid = {"algo": Damped, "damped": {"gain": [-1, 1]}, "seed": [0, 1], "pick": "gain", "lr": 0.5}
    results = fedsim.sweep(**grid, **shared)
    assert results.table[["algo", "gain", "n"]].to_numpy().tolist() == [["Damped", 1, 2]]
    alone = fedsim.run(algo=Damped, gain=1, seed=1, lr=0.5, **shared)
    assert_same_run(results.runs["path"][1], alone.path)
    assert results.run(seed=1).model().state_dict().keys() == alone.model().state_dict().keys()

    monkeypatch.setattr(pool, "launch", lambda *_: pytest.fail("it was started again"))
    assert fedsim.sweep(**grid, **shared).table.equals(results.table)
    assert fedsim.compare(results, pick=None).table["n"].tolist() == [1, 2]


def test_a_failure_is_raised_after_all_runs_were_tried_and_a_note_comes_once(monkeypatch, capsys):
    def launch(given, share, stop):
        tried.append(given["seed"])
        raise fedsim.RunFailed("out of memory")

    tried = []
    monkeypatch.setattr(pool, "launch", launch)
    train, (x, y) = blobs(0)
    with pytest.raises(fedsim.RunFailed, match=r"seed=0: out of memory\n.*4 failed"):
        fedsim.sweep(dataset=(train, (x, 0 * y)), seed=[0, 1], tau=[1, 2], jobs=1, **SMALL)
    assert tried == [0, 0, 1, 1] and capsys.readouterr().err.count("every test sample") == 1
