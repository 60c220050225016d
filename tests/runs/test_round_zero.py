"""Curves start with the model that no client has trained yet."""

import numpy as np
import pytest
import torch
from running import small
from torch.nn import functional as F

import fedsim
from fedsim.experiment.plan import Plan
from fedsim.models import catalog
from fedsim.settings.groups import RateSettings, RoundSettings


class Averaged(fedsim.Algorithm):
    """Its model is the mean of the server's so far, which is 0 / 0 before the first round."""

    def init(self, clients, server):
        server.state["total"] = torch.zeros_like(server.x)
        server.state["count"] = 0

    def update(self, server, mean):
        server.x += mean["delta"]
        server.state["total"] += server.x
        server.state["count"] += 1

    def global_model(self, server):
        return server.state["total"] / server.state["count"]


@pytest.mark.parametrize("algo", [Averaged, "ditto"])
def test_the_first_row_scores_the_initial_weights_and_has_cost_nothing(tmp_path, algo):
    run = fedsim.run(**small(tmp_path, algo=algo, rounds=2, workers=1, quiet=True))
    data = np.load(run.config["dataset"])
    logits = catalog.build("linear", (8,), 3, seed=0)(torch.tensor(data["x_test"]).float())
    first = run.metrics.iloc[0]
    assert (run.status, run.metrics["round"].tolist()) == ("done", [0, 1, 2])
    assert first.test_loss == pytest.approx(F.cross_entropy(logits, torch.tensor(data["y_test"])).item())
    assert first.personal_acc == first.test_acc
    assert not first[["epoch", "samples", "bytes_up", "bytes_down", "wall_s", "sim_s"]].any()
    assert first[["lr", "train_loss", "train_acc", "drift"]].isna().all()


@pytest.mark.parametrize(
    ("length", "gap"),
    [
        ({"epochs": 10}, 49),
        ({"epochs": 200}, 49),
        ({"epochs": 2}, 10),
        ({"epochs": 1}, 5),
        ({"rounds": 20}, 5),
    ],
)
def test_a_short_run_has_ten_points_if_it_can_afford_them(length, gap):
    cifar10 = Plan(RoundSettings(clients=4, **length), RateSettings(), np.full(4, 12_500))
    assert cifar10.evaluation_gap(scored=10_000) == gap
