"""Faults that hand-written distributed scripts have, and where workers are placed.

Three more are tested with whole commands: a start under torchrun that also spawns in test_torchrun.py,
and a failed run's exit status and ranks that all print in test_command.py.
"""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from running import SABOTEUR, rows, small, weights, write_blobs
from torch import nn

from fedsim.errors import BadInput
from fedsim.runtime import children, setup
from fedsim.runtime.launch import launch
from fedsim.runtime.placement import Placement, Share, place, spread
from fedsim.settings.groups import PlacementSettings


def column(folder, name):
    return [float(row[name]) for row in rows(folder)]


def test_local_sgd_drifts_and_synchronous_sgd_does_not(tmp_path):
    common = small(tmp_path, model=f"{SABOTEUR}:dropout", clients=2, rounds=2)
    local, sync = (
        launch(common | {"algo": a, "out": f"{tmp_path}/{a}"}).folder for a in ("localsgd", "sync")
    )
    assert min(column(local, "drift")) > 1e-3 and max(column(sync, "drift")) == 0


def test_a_model_that_averages_by_itself_is_refused(tmp_path):
    def model(shape, classes):
        return nn.Sequential(nn.Linear(shape[0], 4), nn.SyncBatchNorm(4), nn.Linear(4, classes))

    with pytest.raises(BadInput, match="SyncBatchNorm"):
        launch(small(tmp_path, model=model))


def test_a_worker_selects_its_own_gpu(tmp_path):
    def task(pulse, send):
        from unittest import mock

        with mock.patch("torch.cuda.set_device") as set_device:
            setup.configure_process(torch.device("cuda:3"), 1, False)
        return [str(call.args[0]) for call in set_device.call_args_list]

    children.warm_up()
    child = children.Child(task, tmp_path / "scratch")
    while isinstance(message := child.receive(), children.Alive):
        pass
    child.end()
    assert message.value == ["cuda:3"]


@pytest.mark.parametrize("algo", ["fedavg", "sync"])
def test_unequal_batch_counts_and_an_idle_worker_do_not_hang(tmp_path, algo):
    unequal = {"partition": "quantity:1", "clients": 2, "workers": 3, "tau": None, "local_epochs": 1}
    folder = launch(small(tmp_path, algo=algo, rounds=2, **unequal)).folder
    sizes = np.loadtxt(folder / "clients.csv", int, delimiter=",", skiprows=1)[:, 1]
    assert len(set(-(-sizes // 8))) == 2 and sizes.sum() == 240
    assert column(folder, "samples") == [240, 480]


def test_8_times_20_equals_1_times_160(tmp_path):
    common = small(tmp_path, algo="localsgd", tau=1, dataset=write_blobs(tmp_path / "160.npz", 160))
    many = launch(common | {"clients": 8, "batch_size": 20, "workers": 3}).folder
    one = launch(common | {"clients": 1, "batch_size": 160, "workers": 1, "out": f"{tmp_path}/one"}).folder
    torch.testing.assert_close(weights(many), weights(one), atol=1e-5, rtol=0)
    for name in ("samples", "lr", "train_loss", "train_acc", "test_loss"):
        assert column(many, name) == pytest.approx(column(one, name), abs=1e-4)


def test_data_sorted_by_class_is_shuffled(tmp_path):
    data = write_blobs(tmp_path / "sorted.npz", ordered=True)
    # BatchNorm over a batch of one class removes all that tells the classes apart.
    common = small(tmp_path, dataset=data, model=f"{SABOTEUR}:dropout", clients=3, tau=10, rounds=4)
    folder = launch(common).folder
    assert np.loadtxt(folder / "clients.csv", int, delimiter=",", skiprows=1)[:, 2:].min() > 10
    assert column(folder, "test_acc")[-1] > 90


def test_validation_and_the_batchnorm_pass_of_swa_run_on_all_workers(tmp_path):
    common = small(tmp_path, model=f"{SABOTEUR}:dropout", val_fraction=0.25, swa_start=1, tau=5)
    last = rows(launch(common).folder)[-1]
    assert float(last["val_acc"]) > 85 and float(last["swa_acc"]) > 85


@pytest.mark.parametrize(
    ("gpus", "clients", "expected"),
    [
        (0, 4, Placement(["cpu"] * 4, "gloo", 2)),
        (0, 100, Placement(["cpu"] * 8, "gloo", 1)),
        (0, 1, Placement(["cpu"], "gloo", 8)),
        (1, 4, Placement(["cuda:0"], "nccl", 1)),
        (2, 4, Placement(["cuda:0", "cuda:1"], "nccl", 1)),
        (4, 4, Placement(["cuda:0", "cuda:1", "cuda:2", "cuda:3"], "nccl", 1)),
        (8, 4, Placement(["cuda:0", "cuda:1", "cuda:2", "cuda:3"], "nccl", 1)),
        (8, 100, Placement([f"cuda:{gpu}" for gpu in range(8)], "nccl", 1)),
    ],
)
def test_default_placement(gpus, clients, expected):
    assert place(PlacementSettings(), clients, list(range(gpus)), cores=8) == expected


def test_placement_follows_the_flags():
    shared = place(PlacementSettings(workers=3), 4, [0, 1], 8)
    assert (shared.devices, shared.backend) == (["cuda:0", "cuda:1", "cuda:0"], "gloo")
    assert place(PlacementSettings(backend="gloo"), 2, [0, 1], 8) == Placement(
        ["cuda:0", "cuda:1"], "gloo", 1
    )
    assert place(PlacementSettings(device="cpu"), 2, [0, 1], 8) == Placement(["cpu", "cpu"], "gloo", 4)
    for flags, gpus in [({"device": "cuda"}, []), ({"backend": "nccl"}, []), ({"backend": "nccl"}, [0])]:
        with pytest.raises(BadInput, match="--backend gloo"):
            place(PlacementSettings(workers=2, **flags), 4, gpus, 8)


@pytest.mark.parametrize("gpus", [1, 2, 4, 8])
@pytest.mark.parametrize("runs", [1, 2, 3, 8])
def test_runs_side_by_side_share_a_gpu_only_when_they_must(gpus, runs):
    taken = [Share(index, runs).of(list(range(gpus)), 16)[0] for index in range(runs)]
    assert all(taken) and np.bincount(np.concatenate(taken)).max() == -(-runs // gpus)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.integers(1, 8))
def test_no_worker_has_a_whole_client_more_than_another(loads, workers):
    totals = np.bincount(spread(np.array(loads), workers), loads, workers)
    assert len(totals) == workers and np.ptp(totals) <= max(loads)
    assert np.count_nonzero(totals) == min(workers, len(loads))
