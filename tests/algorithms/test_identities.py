"""What must hold between algorithms, and between an algorithm and plain torch, in real worker processes."""

import itertools

import numpy as np
import pytest
import torch
from reference import BASE, EQUAL, FLAGS, UNEQUAL, Reference, assert_same, bare, normed, write_data
from torch.nn.functional import cross_entropy

import fedsim
from fedsim.algorithms.cocod import CoCoD
from fedsim.algorithms.easgd import EASGD


class Lab:
    def __init__(self, folder):
        self.folder, self.count = folder, itertools.count()
        self.equal = write_data(folder / "equal.npz", EQUAL)
        self.unequal = write_data(folder / "unequal.npz", UNEQUAL)

    def given(self, algo, **flags):
        length = {} if "local_epochs" in flags else {"tau": 3}
        own = FLAGS.get(algo, {}) | ({"server_lr": 1.0} if algo in ("fedavg", "fedavgm") else {})
        return BASE | {"algo": algo, "dataset": self.unequal, "model": normed} | length | own | flags

    def run(self, algo, **flags):
        return fedsim.run(**self.given(algo, **flags), out=self.folder / str(next(self.count)))

    def model(self, algo, **flags):
        return torch.load(self.run(algo, **flags).path / "model.pt")

    def state(self, algo, **flags):
        return torch.load(self.run(algo, **flags).path / "checkpoint.pt")

    def on_joined_batches(self, **flags):
        """One model and one torch optimizer, fed all clients' batches at once."""
        reference = Reference(self.given("sync", **flags), self.folder)
        model, optimizer = reference.server, reference.joint
        for number in range(reference.s.rounds):
            steps = list(zip(*(reference.samples(number, i) for i in range(reference.n)), strict=True))
            for step, batches in enumerate(steps):
                optimizer.param_groups[0]["lr"] = reference.rate(number, step, len(steps))
                reference.backward(model, np.concatenate(batches))
                optimizer.step()
        return model.state_dict()


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


def gap(one, other):
    return max((one[key] - other[key]).abs().max() for key in one)


def rows(state, key):
    return torch.stack([row for _, row in sorted(state["clients"][key].items())])


def test_local_sgd_at_tau_1_is_sync_is_one_large_batch(lab):
    flags = {"dataset": lab.equal, "model": bare, "tau": 1, "rounds": 9}
    joined = lab.on_joined_batches(**flags)
    assert_same(lab.model("sync", **flags), joined)
    assert_same(lab.model("localsgd", gmf=0, **flags), joined)


def test_sync_is_one_large_batch_under_adamw(lab):
    flags = {"dataset": lab.equal, "model": bare, "optimizer": "adamw"}
    assert_same(lab.model("sync", **flags), lab.on_joined_batches(**flags))


def test_one_client_is_torch_sgd(lab):
    flags = {"dataset": write_data(lab.folder / "one.npz", [40]), "workers": 1}
    assert_same(lab.model("localsgd", gmf=0, **flags), lab.on_joined_batches(**flags))


def test_fedavg_with_equal_clients_and_no_momentum_is_local_sgd(lab):
    flags = {"dataset": lab.equal, "momentum": 0}
    assert_same(lab.model("fedavg", **flags), lab.model("localsgd", gmf=0, **flags))


def test_fedavg_with_one_full_batch_is_gradient_descent_on_the_pooled_data(lab):
    data, model = np.load(lab.unequal), bare()
    optimizer = torch.optim.SGD(model.parameters(), BASE["lr"], weight_decay=BASE["weight_decay"])
    for _ in range(BASE["rounds"]):
        optimizer.zero_grad()
        cross_entropy(model(torch.tensor(data["x_train"]).double()), torch.tensor(data["y_train"])).backward()
        optimizer.step()
    found = lab.model("fedavg", model=bare, local_epochs=1, batch_size=64, momentum=0, schedule="constant")
    assert_same(found, model.state_dict())


def test_global_momentum_at_a_constant_rate_is_fedavgm(lab):
    flags = {"dataset": lab.equal, "schedule": "constant", "keep_momentum": False}
    assert_same(lab.model("localsgd", gmf=0.6, **flags), lab.model("fedavgm", server_momentum=0.6, **flags))


def test_diloco_with_a_plain_outer_step_is_local_sgd(lab):
    plain = lab.model("diloco", outer_lr=1, outer_momentum=0)
    assert_same(plain, lab.model("localsgd", gmf=0, optimizer="adamw", lr=FLAGS["diloco"]["lr"]))


def test_fedprox_is_fedavg_only_without_mu_or_with_one_step(lab):
    fedavg = lab.model("fedavg")
    assert_same(lab.model("fedprox", mu=0), fedavg, 0)
    assert gap(lab.model("fedprox", mu=0.01), fedavg) > 1e-5
    assert_same(lab.model("fedprox", mu=1, tau=1), lab.model("fedavg", tau=1))


def test_fednova_is_fedavg_only_with_equal_steps(lab):
    assert_same(lab.model("fednova"), lab.model("fedavg"))
    assert gap(lab.model("fednova", local_epochs=1), lab.model("fedavg", local_epochs=1)) > 1e-3


def test_scaffolds_first_round_is_uniform_fedavg(lab):
    assert_same(lab.model("scaffold", rounds=1), lab.model("fedavg", weighting="uniform", rounds=1))


@pytest.mark.parametrize("rounds", [1, 4])
def test_scaffolds_control_is_the_mean_of_all_clients_controls(lab, rounds):
    state = lab.state("scaffold", cohort=2, rounds=rounds)
    assert state["server"]["c"].abs().max() > 0.01
    torch.testing.assert_close(state["server"]["c"], rows(state, "state/c").sum(0) / 4, rtol=0, atol=1e-12)


def test_overlaps_anchor_without_momentum_is_the_clients_mean(lab):
    state = lab.state("overlap", gmf=0)
    anchor = state["model"]["weights"][0] + state["in_flight"]
    torch.testing.assert_close(anchor, rows(state, "weights").mean(0), rtol=0, atol=1e-12)


def test_overlapped_is_the_same_rule_run_blocking(lab):
    # A checkpoint after every round waits for the average before the next step is taken.
    assert_same(lab.model("overlap", checkpoint_every=0), lab.model("overlap", checkpoint_every=1e6), 0)


@pytest.mark.parametrize("kind", [EASGD, CoCoD])
def test_mixing_alone_moves_the_clients_and_keeps_their_total(lab, kind):
    class Coasting(kind):
        def correct(self, clients, server):
            clients.grad *= server.round < 2

    early, late = (lab.state(Coasting, rounds=rounds, momentum=0, weight_decay=0) for rounds in (2, 6))

    def total(state):
        centre = state["model"]["weights"][0] + 4 * state["in_flight"]
        return rows(state, "weights").sum(0) + (centre if kind is EASGD else 0)

    assert (rows(late, "weights") - rows(early, "weights")).abs().max() > 1e-3
    torch.testing.assert_close(total(late), total(early), rtol=0, atol=1e-12)


@pytest.mark.parametrize("algo", ["overlap", "scaffold"])
def test_1_2_and_4_workers_agree_to_rounding(lab, algo):
    one, two, four = (lab.model(algo, workers=workers, local_epochs=1) for workers in (1, 2, 4))
    assert_same(two, one, 1e-12)
    assert_same(four, one, 1e-12)


def test_a_servers_noise_is_the_same_on_every_worker_and_follows_the_seed(lab):
    class Noisy(fedsim.Algorithm):
        def init(self, clients, server):
            server.state["drawn"] = torch.randn(1)

        def update(self, server, mean):
            server.state["drawn"] += torch.randn(1)
            server.x += mean["delta"] + 0.01 * torch.randn_like(server.x)

    one, four, other = lab.state(Noisy, workers=1), lab.state(Noisy, workers=4), lab.state(Noisy, seed=4)
    assert_same(four["model"], one["model"])
    assert other["server"]["drawn"] != one["server"]["drawn"]
