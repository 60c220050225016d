"""What a run loads as it starts, and what its header says."""

import pytest

from fedsim.launch import launch
from fedsim.process import children, machine
from fedsim.settings.run import resolve


@pytest.mark.parametrize(
    ("runs", "has_gpus", "switch", "loads"),
    [
        ([{}], False, "1", True),
        ([{}], False, "0", False),
        ([{}], True, "1", False),
        ([{"device": "cpu"}], True, "1", True),
        ([{"engine": "plain"}], False, "1", False),
        ([{"engine": "plain"}, {}], False, "1", True),
    ],
)
def test_the_fork_server_loads_numba_only_for_runs_that_may_use_it(
    runs, has_gpus, switch, loads, monkeypatch
):
    preloaded = []
    monkeypatch.setenv("FEDSIM_NUMBA", switch)
    monkeypatch.setattr(machine, "seems_to_have_gpus", lambda: has_gpus)
    monkeypatch.setattr(children, "warm_up", lambda *modules: preloaded.extend(modules))
    launch.warm_up_for(map(resolve, runs))
    assert preloaded == (["fedsim.engine.stacked.cpu.loops"] if loads else [])


def test_the_header_names_no_back_end_for_one_worker(tmp_path, capsys):
    data = {"dataset": "synthetic", "train_samples": 40, "test_samples": 10}
    given = {
        "model": "mlp",
        "clients": 2,
        "workers": 1,
        "rounds": 1,
        "engine": "plain",
        "out": tmp_path / "run",
    }
    assert launch.launch(data | given).status == "done"
    assert capsys.readouterr().out.startswith("localsgd: 2 clients on 1 worker; plain engine")
