"""Faults that hand-written distributed scripts have.

Three more are tested with whole commands: a start under torchrun that also spawns in test_torchrun.py,
and a failed run's exit status and ranks that all print in test_command.py.
"""

import numpy as np
import pytest
import torch
from running import SABOTEUR, rows, small, weights, write_blobs
from torch import nn

from fedsim.errors import BadInput
from fedsim.launch.launch import launch
from fedsim.process import children
from fedsim.startup import tuning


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
    def task(heartbeat, send):
        from unittest import mock

        with mock.patch("torch.cuda.set_device") as set_device:
            tuning.configure_process(torch.device("cuda:3"), 1, False)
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


def test_the_batchnorm_pass_of_swa_is_made_once_for_each_evaluation(tmp_path):
    class Counted(nn.BatchNorm1d):
        def forward(self, x):
            with open(tmp_path / "passes", "a") as passes:
                passes.write("x" * (self.momentum == 1))
            return super().forward(x)

    def model(shape, classes):
        return nn.Sequential(Counted(shape[0]), nn.Linear(shape[0], classes))

    folder = launch(small(tmp_path, model=model, swa_start=0, rounds=3, workers=1)).folder
    assert (tmp_path / "passes").read_text() == "xxx"
    # A finished run that is resumed evaluates nothing, and must still save the same model.
    saved = torch.load(folder / "model_swa.pt")
    launch({"resume": str(folder), "model": model})
    torch.testing.assert_close(torch.load(folder / "model_swa.pt"), saved, atol=0, rtol=0)
