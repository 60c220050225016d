"""A few cases of benchmarks/fault_injection.py."""

import itertools

import pytest
from running import ROOT

from fedsim.runtime.launch import launch
from fedsim.usercode import load_file

injection = load_file(ROOT / "benchmarks/fault_injection.py")


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return injection.Bench(tmp_path_factory.mktemp("injection"))


@pytest.mark.parametrize(("victim", "in_write"), [(None, True), (0, True), (1, False)])
def test_a_killed_run_ends_cleanly_and_resumes_exactly(bench, monkeypatch, victim, in_write):
    monkeypatch.setattr(injection, "DEADLINE", 60)
    drawn = (injection.Case.draw(0, number) for number in itertools.count())
    case = next(case for case in drawn if (case.victim, case.in_write) == (victim, in_write))
    _, torn = bench.try_case(case)
    assert torn or victim != 0


def test_a_resume_that_differs_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(injection, "DEADLINE", 60)
    bench = injection.Bench(tmp_path)
    launch(bench.settings("overlap", tmp_path / "overlap") | {"lr": 0.01})
    with pytest.raises(injection.Broken, match=r"model\.pt differs"):
        bench.try_case(injection.Case("overlap", None, 0, False, 0.0))
