"""A few cases of benchmarks/fault_injection.py."""

import itertools

import pytest
from running import ROOT

from fedsim.launch.launch import launch
from fedsim.util.usercode import load_file

injection = load_file(ROOT / "benchmarks/fault_injection.py")


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return injection.Bench(tmp_path_factory.mktemp("injection"))


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(injection, "DEADLINE", 60)


def kill_in_a_write(bench, victim):
    """`try_case` raises unless the run ends cleanly and resumes exactly."""
    drawn = (injection.Case.draw(0, number) for number in itertools.count())
    return bench.try_case(next(case for case in drawn if case.victim == victim and case.in_write))


@pytest.mark.parametrize("victim", [None, 1], ids=["parent", "other worker"])
def test_a_run_killed_during_a_checkpoint_ends_cleanly_and_resumes_exactly(bench, victim):
    assert kill_in_a_write(bench, victim).in_write


def test_a_half_written_checkpoint_does_not_spoil_the_resume(bench):
    assert kill_in_a_write(bench, victim=0).torn


def test_a_resume_that_differs_is_caught(tmp_path):
    bench = injection.Bench(tmp_path)
    launch(bench.settings("overlap", tmp_path / "overlap") | {"lr": 0.01})
    with pytest.raises(injection.Broken, match=r"model\.pt differs"):
        bench.try_case(injection.Case("overlap", None, 0, False, 0.0))
