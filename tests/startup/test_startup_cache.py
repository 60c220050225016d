"""What a run remembers of its timings and its checks, and what makes it forget."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import own_models
import pytest
import torch
from choosing import table
from rig import Rig
from running import assert_same_run, small
from torch import nn

import fedsim
from fedsim.errors import BadInput
from fedsim.startup.choice import ways
from fedsim.startup.choice.verdicts import CachedVerdicts
from fedsim.startup.choice.ways import PLAIN, Candidate

GROUPED = Candidate("grouped", 8)
HALVED = Candidate("grouped", 4)
STREAMS = Candidate("streams", 8)
CANDIDATES = [GROUPED, HALVED, STREAMS, PLAIN]
TIMES = {GROUPED: 3.0, HALVED: 2.0, STREAMS: None, PLAIN: 1.0}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSIM_STARTUP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def never(*args):
    raise AssertionError("it was not cached")


def test_the_fastest_comes_first_and_one_that_fails_is_dropped():
    assert ways.ranked(CANDIDATES, TIMES.get, "card") == [PLAIN, HALVED, GROUPED]


def test_near_ties_keep_the_order_of_preference():
    times = {GROUPED: 1.07, HALVED: 1.03, STREAMS: 1.0, PLAIN: 1.0}
    assert ways.ranked(CANDIDATES, times.get, "card")[0] == HALVED


def test_each_way_is_timed_once_even_with_no_time_left(monkeypatch):
    monkeypatch.setattr(ways, "_BUDGET", 0)
    assert ways.ranked(CANDIDATES, TIMES.get, "card") == [PLAIN, GROUPED]


def test_a_ranking_is_kept_for_its_own_conditions():
    first = ways.ranked(CANDIDATES, TIMES.get, "card")
    assert ways.ranked(CANDIDATES, never, "card") == first
    assert ways.ranked(CANDIDATES, lambda candidate: 1.0, "other card") == CANDIDATES


def test_runs_that_start_together_time_once():
    timed = []
    barrier = threading.Barrier(3)

    def timer(candidate):
        timed.append(candidate)
        threading.Event().wait(0.01)
        return TIMES[candidate]

    def start(number):
        barrier.wait()
        return ways.ranked(CANDIDATES, timer, "card")

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(start, range(3))) == [[PLAIN, HALVED, GROUPED]] * 3
    assert sorted(timed) == sorted(CANDIDATES)


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:9], lambda text: text.replace(b"4", b"5"), lambda text: b"\xff", lambda text: b"7"],
)
def test_a_damaged_entry_is_timed_again_and_mended(cache, damage):
    first = ways.ranked(CANDIDATES, TIMES.get, "card")
    (entry,) = cache.glob("*.json")
    entry.write_bytes(damage(entry.read_bytes()))
    assert ways.ranked(CANDIDATES, TIMES.get, "card") == first
    assert ways.ranked(CANDIDATES, never, "card") == first


def test_a_cache_that_cannot_be_written_stops_nothing(cache):
    cache.write_text("a file where the folder should be")
    assert ways.ranked(CANDIDATES, TIMES.get, "card")[0] == PLAIN


@pytest.mark.parametrize(
    ("largest", "clients", "sizes"),
    [(50, 50, [50, 25, 13]), (4, 4, [4, 2]), (30, 100, [30, 13, 7]), (1, 9, [1])],
)
def test_wave_sizes(largest, clients, sizes):
    assert ways.wave_sizes(largest, clients) == sizes


class Configured(nn.Linear):
    """Its code stays the same whatever the file says."""

    def __init__(self, shape, classes, path):
        super().__init__(shape[0], classes)
        self.path = path

    def forward(self, x):
        return super().forward(getattr(torch, self.path.read_text())(x))


def verdicts(folder, model=own_models.Unused, x=None, **settings):
    rig = Rig(folder, table(folder, x), model=model, **settings)
    return CachedVerdicts(rig.experiment, rig.problem)


def is_remembered(found, question="tuned"):
    return found.why_not(question, lambda: "it was checked again") is None


def test_a_pass_holds_for_the_same_model_data_and_machine_alone(tmp_path, monkeypatch):
    verdicts(tmp_path).why_not("tuned", lambda: None)
    assert is_remembered(verdicts(tmp_path, lr=0.5, algo="fedprox"))
    assert not is_remembered(verdicts(tmp_path), "bf16")
    assert not is_remembered(verdicts(tmp_path, seed=7))
    assert not is_remembered(verdicts(tmp_path, model=own_models.tied))
    assert not is_remembered(verdicts(tmp_path, x=np.ones((24, 6))))
    for name, value in {"FEDSIM_NUMBA": "0", "ONEDNN_MAX_CPU_ISA": "AVX2"}.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert not is_remembered(verdicts(tmp_path))
    (tmp_path / "packages/timm-2.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "packages")
    assert not is_remembered(verdicts(tmp_path))


def test_a_model_that_runs_otherwise_with_the_same_code_is_checked_again(tmp_path):
    path = tmp_path / "activation.txt"
    model = partial(Configured, path=path)
    path.write_text("tanh")
    verdicts(tmp_path, model).why_not("tuned", lambda: None)
    assert is_remembered(verdicts(tmp_path, model))
    path.write_text("relu")
    assert not is_remembered(verdicts(tmp_path, model))


def test_no_failure_or_refusal_is_kept(tmp_path, cache):
    def refuse():
        raise BadInput("no")

    found = verdicts(tmp_path)
    assert found.why_not("tuned", lambda: "out of memory") == "out of memory"
    with pytest.raises(BadInput):
        found.why_not("plain", refuse)
    assert not list(cache.glob("*"))


def test_a_models_facts_come_back_whole(tmp_path):
    rig = Rig(tmp_path, table(tmp_path), model=own_models.Unused)
    assert rig.facts.unused
    CachedVerdicts(rig.experiment, rig.problem).model_facts(lambda: rig.facts)
    assert CachedVerdicts(rig.experiment, rig.problem).model_facts(never) == rig.facts


def test_a_cached_start_checks_nothing_and_changes_no_bit(tmp_path, cache):
    def model(shape, classes):
        return nn.Sequential(
            nn.Linear(shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, classes)
        )

    settings = small(tmp_path, model=model, algo="fedavg", engine=None, precision=None, workers=1, rounds=2)
    checked = fedsim.run(**settings)
    written = {entry: entry.stat().st_mtime_ns for entry in cache.iterdir()}
    cached = fedsim.run(**settings | {"out": tmp_path / "again"})
    assert len(written) >= 3
    assert {entry: entry.stat().st_mtime_ns for entry in cache.iterdir()} == written
    assert_same_run(cached.path, checked.path)
