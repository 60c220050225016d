"""Runs whose clients the clock chose: their timeline, and that they are not timed again."""

import pytest
from event_loop import LINK, SIZES, write_profiles
from reference import BASE, bare, write_data

import fedsim
from fedsim.cli.compare import main
from fedsim.comparisons import records, retime
from fedsim.comparisons.plots import timeline
from fedsim.errors import BadInput


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timed")
    given = BASE | {"dataset": write_data(folder / "data.npz", SIZES), "model": bare, "engine": "plain"}
    given |= {"profiles": write_profiles(folder / "profiles.csv"), "network": LINK, "workers": 1, "tau": 3}
    fedsim.run(**given, algo="fedbuff", buffer=2, out=folder / "buffered")
    fedsim.run(**given, algo="fedavg", cohort=4, overselect=1.5, out=folder / "first")
    fedsim.run(**given, algo="fedavg", out=folder / "plain")
    return folder


def panel(folder):
    (record,) = records.collect([str(folder)], [])
    end = record.column("sim_s")[-1]
    exchanges, until = timeline.first_exchanges(record, 1.001 * end)
    assert list(retime.replay(record))[-1] == end
    return timeline.timeline_figure({"run": exchanges}, until).axes[0], record


def test_the_timeline_shows_each_arrival_and_its_staleness(runs):
    axes, record = panel(runs / "buffered")
    assert sum(len(line.get_xdata()) for line in axes.lines) == 10
    staleness = [int(text.get_text()) for text in axes.texts]
    assert sum(staleness) / 10 == record.column("staleness")[-1]


def test_the_timeline_shows_late_clients(runs):
    axes, record = panel(runs / "first")
    late_bars = [len(row.get_paths()) for row in axes.collections[2::3]]
    assert late_bars == [0, 0, 5, 0, 0, 5]
    assert record.column("late")[-1] == 10


def test_only_runs_that_would_train_the_same_are_timed_again(runs):
    notes = []
    found = records.collect([str(runs)], notes)
    retime.retime(found, {"network": "wan"}, notes)
    assert {run.path.name: "sim_s" in run.metrics for run in found} == {
        "buffered": False,
        "first": False,
        "plain": True,
    }
    assert [name in note for name, note in zip(["buffered", "first"], notes, strict=True)] == [True, True]
    with pytest.raises(BadInput, match=r"buffered \(fedbuff\).*order of their arrival"):
        main([str(runs / "buffered"), "--network", "wan"])
    with pytest.raises(BadInput, match="among those online"):
        main([str(runs / "plain"), "--availability", "0.5"])
