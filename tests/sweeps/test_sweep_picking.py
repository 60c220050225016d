"""`fedsim sweep --pick`, with made-up runs in place of training."""

import csv
import io
from pathlib import Path

import pytest
from made_up_runs import make_run

from fedsim.cli.main import main
from fedsim.launch.launch import RunOutcome
from fedsim.runs.run import Run
from fedsim.sweeps import folder, pool, preflight

pytestmark = pytest.mark.usefixtures("in_scratch")
GRID = "--dataset synthetic --lr 0.01 0.1 1 --val-fraction 0.1 --jobs 1"


@pytest.fixture
def outcomes(monkeypatch):
    """A validation score or a status for each (lr, seed). Each is taken away when its run starts."""
    outcomes = {}

    def launch(given, share, stop):
        flags = {key: value for key, value in given.items() if key not in ("out", "resume", "quiet")}
        outcome = outcomes.pop((float(flags["lr"]), int(flags["seed"])))
        status = outcome if isinstance(outcome, str) else "done"
        val = outcome if status == "done" else 99.0
        path = given.get("out") or given["resume"]
        for file in path.iterdir():
            file.unlink()
        make_run(path, [100 - val], status, val=val, extra={"wall_s": 1.0}, **flags)
        if status == "interrupted":
            stop.set()
        return RunOutcome(path, status, status)

    monkeypatch.setattr(pool, "launch", launch)
    monkeypatch.setattr(preflight, "try_all", lambda points: [])
    monkeypatch.setattr(folder.SweepFolder, "_settled", lambda self, point: point)
    monkeypatch.setattr(folder.SweepFolder, "_dataset", lambda self, point: Run)
    monkeypatch.setattr(Run, "identity", None, raising=False)
    monkeypatch.setattr(folder, "is_same_data", lambda identity, info: True)
    return outcomes


def sweep(flags):
    return main(["sweep", *GRID.split(), *flags.split()])


def picked(capsys):
    capsys.readouterr()
    assert main(["compare", "runs", "--pick", "lr", "--format", "csv"]) == 0
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    return float(row["lr"]), int(row["n"])


def test_further_seeds_run_at_the_picked_value_which_stays_picked_however_they_do(outcomes, capsys):
    outcomes |= {(0.01, 0): 60.0, (0.1, 0): 70.0, (1, 0): "diverged", (0.1, 1): 10.0, (0.1, 2): 10.0}
    Path("grid.toml").write_text('pick = ["lr"]\nseed = [0, 1, 2]\nname = "sweep"')
    assert sweep("--config grid.toml") == sweep("--config grid.toml") == 0
    assert not outcomes and picked(capsys) == (0.1, 3)


def test_it_reuses_a_plain_sweeps_runs_and_goes_on_after_an_interruption(outcomes, capsys):
    outcomes |= {(0.01, 0): 60.0, (0.1, 0): 70.0, (1, 0): 65.0, (0.1, 1): "interrupted"}
    assert sweep("--seed 0") == 0
    assert sweep("--seed 0 1 2 --pick lr") == 130
    assert picked(capsys) == (0.1, 1)
    outcomes |= {(0.1, 1): 50.0, (0.1, 2): 50.0}
    assert sweep("--seed 0 1 2 --pick lr") == 0
    assert not outcomes and picked(capsys) == (0.1, 3)


def test_a_value_that_diverges_at_a_later_seed_gives_way_to_the_next_best(outcomes, capsys):
    outcomes |= {(0.01, 0): 60.0, (0.1, 0): 70.0, (1, 0): 80.0, (1, 1): "diverged", (0.1, 1): 20.0}
    assert sweep("--seed 0 1 --pick lr") == 0
    assert not outcomes and picked(capsys) == (0.1, 2)


def test_it_fails_if_every_value_diverges(outcomes):
    outcomes |= {(lr, 0): "diverged" for lr in (0.01, 0.1, 1)}
    assert sweep("--seed 0 1 --pick lr") == 1
    assert not outcomes


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--pick lr --val-fraction 0", "add --val-fraction"),
        ("--pick lr tau", "several values of --tau"),
        ("--seed 0 1 --pick seed", "a seed is none"),
        ("--pick", "needs a value"),
    ],
)
def test_a_pick_that_cannot_be_made_is_refused_before_any_run(flags, reason, capsys):
    assert sweep(flags) == 2
    assert reason in capsys.readouterr().err and not Path("runs").exists()
