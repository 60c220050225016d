"""Each logged figure means what its heading says."""

import numpy as np
import pytest
import torch
from running import small
from torch import nn

import fedsim
from fedsim.algorithms.fedavg import FedAvg


def normed(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, classes))


def run(folder, **changes):
    return fedsim.run(**small(folder, **{"algo": "fedavg", "workers": 1, "quiet": True} | changes))


def sites(folder, test_ids):
    """Four sites, of which the last has its labels the other way round."""
    random = np.random.default_rng(0)
    x = random.normal(size=(1000, 5)).astype("f")
    site = np.arange(1000) % 4
    y = ((x[:, 0] > 0) ^ (site == 3)).astype(int)
    arrays = {"x_train": x[:800], "y_train": y[:800], "x_test": x[800:], "y_test": y[800:]}
    arrays |= {"client_train": site[:800]} | ({"client_test": site[800:]} if test_ids else {})
    np.savez(folder / "sites.npz", **arrays)
    return {"dataset": str(folder / "sites.npz"), "partition": "natural", "clients": None, "tau": 20}


def accuracy(model, state, x, y):
    model.load_state_dict(state)
    return 100 * (model.eval()(torch.from_numpy(x)).argmax(1).numpy() == y).mean()


def test_the_global_and_the_personal_models_each_have_their_own_figure(tmp_path):
    done = run(tmp_path, algo="fedbn", model=normed, workers=2, **sites(tmp_path, test_ids=True))
    data = np.load(tmp_path / "sites.npz")
    x, y = data["x_test"], data["y_test"]
    shared = torch.load(done.path / "model.pt")
    personal = torch.load(done.path / "model_personal.pt")
    each = [accuracy(normed([5], 2), shared | personal[str(i)], x[i::4], y[i::4]) for i in range(4)]
    last = done.metrics.iloc[-1]
    assert last.test_acc == pytest.approx(accuracy(normed([5], 2), shared, x, y))
    assert last.personal_acc == pytest.approx(np.mean(each))
    assert last.client_acc_worst == pytest.approx(min(each))


def test_natural_clients_have_an_accuracy_only_where_it_is_measured(tmp_path):
    measured = run(tmp_path, **sites(tmp_path, test_ids=True))
    assert measured.metrics.client_acc_worst.iloc[-1] < 30
    unknown = run(tmp_path, **sites(tmp_path, test_ids=False), out=tmp_path / "unknown")
    assert not {"client_acc", "client_acc_worst"} & set(unknown.metrics)


def test_no_estimate_is_made_for_classes_that_the_test_set_lacks(tmp_path):
    x = np.random.default_rng(0).normal(size=(90, 4))
    y = np.arange(90) % 3
    np.savez(tmp_path / "two.npz", x_train=x, y_train=y, x_test=x[y < 2], y_test=y[y < 2])
    done = run(tmp_path, dataset=str(tmp_path / "two.npz"), partition="labels:1", clients=3, rounds=1)
    assert "client_acc" not in done.metrics


def test_a_test_set_that_is_sorted_by_class_scores_as_a_mixed_one(tmp_path):
    def model(shape, classes):
        return nn.Sequential(nn.BatchNorm1d(8, track_running_stats=False), nn.Linear(8, classes))

    y = np.r_[np.arange(300) % 3, np.repeat([0, 1, 2], 2048)]
    x = np.random.default_rng(0).normal(size=(len(y), 8)) + 5 * np.eye(8)[y]
    np.savez(tmp_path / "sorted.npz", x_train=x[:300], y_train=y[:300], x_test=x[300:], y_test=y[300:])
    done = run(tmp_path, dataset=str(tmp_path / "sorted.npz"), model=model, tau=10, eval_every=8)
    assert done.metrics.test_acc.iloc[-1] > 95


def test_frozen_statistics_come_through_swa_untouched(tmp_path):
    def model(shape, classes):
        frozen = nn.BatchNorm1d(8).requires_grad_(False).eval()
        frozen.running_mean.fill_(0.3)
        return nn.Sequential(frozen, *normed(shape, classes))

    done = run(tmp_path, model=model, rounds=3, swa_start=0)
    for name in ("model.pt", "model_swa.pt"):
        assert torch.equal(torch.load(done.path / name)["0.running_mean"], torch.full((8,), 0.3))


@pytest.mark.parametrize("hook", ["correct", "send"])
def test_state_counts_as_downloaded_in_the_rounds_that_read_it(tmp_path, hook):
    class Late(FedAvg):
        def init(self, clients, server):
            server.state["d"] = server.zeros()

        def correct(self, clients, server):
            if hook == "correct" and server.round % 2:
                clients.grad += server.state["d"]

        def send(self, clients, server):
            if hook == "send" and server.round % 2:
                clients.x += server.state["d"]
            return super().send(clients, server)

    # One client a round, so that the worker which keeps the log often has none.
    done = run(tmp_path, algo=Late, cohort=1, keep_momentum=True, workers=2)
    model_bytes = 4 * (8 * 3 + 3)
    assert np.diff(done.metrics.bytes_down).tolist() == [model_bytes, 2 * model_bytes] * 4
