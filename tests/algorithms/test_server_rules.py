"""Servers that weigh, extrapolate, choose or look at each message, against the float64 reference."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from reference import BASE, UNEQUAL, Reference, assert_same, bare, normed, write_data
from running import assert_same_run
from torch import nn
from torch.nn.utils import parameters_to_vector

import fedsim
from fedsim.algorithms.fedavg import FedAvg
from fedsim.algorithms.fedexp import FedExP
from fedsim.errors import BadInput, RunFailed
from fedsim.runs import trace
from fedsim.settings.run import resolve

FLAGS = {
    "qfedavg": {"q": 2.0, "weighting": "uniform", "keep_momentum": False},
    "fedexp": {"eps": 1e-4, "weighting": "samples", "keep_momentum": False},
    "mimelite": {"server_momentum": 0.7, "server_lr": 1.0, "weighting": "samples", "keep_momentum": False},
}


class ServerRules(Reference):
    def whole_loss(self, i):
        """Of the global model, on all of a client's samples."""
        own = np.repeat(np.arange(self.n), self.sizes) == i
        return nn.functional.cross_entropy(self.server.eval()(self.inputs[own]), self.labels[own])

    def correction(self, i, x):
        return self.s.server_momentum * self.u if self.name == "mimelite" else 0 * x

    def aggregate(self, x, reach, lr):
        d = {i: x[i] - self.z for i in x}
        self.previous = self.z
        if self.name == "qfedavg":
            q = self.s.q
            losses = {i: self.whole_loss(i).item() + 1e-10 for i in x}
            if self.s.momentum:
                lr = self.mean(reach) / self.s.tau
            # As the paper has it, with the Lipschitz constant 1 / lr.
            steps = {i: -d[i] / lr for i in x}
            bounds = [q * losses[i] ** (q - 1) * steps[i].square().sum() + losses[i] ** q / lr for i in x]
            self.z = self.z - sum(losses[i] ** q * steps[i] for i in x) / sum(bounds)
        elif self.name == "fedexp":
            squares = self.mean({i: d[i].square().sum() for i in x})
            rate = max(1, squares / (2 * (self.mean(d).square().sum() + len(x) * self.s.eps)))
            self.rates = [*getattr(self, "rates", []), rate]
            self.z = self.z + rate * self.mean(d)
        else:
            grads = {i: torch.autograd.grad(self.whole_loss(i), self.weights(self.server)) for i in x}
            self.u = self.s.server_momentum * self.u + self.mean(
                {i: parameters_to_vector(grad.contiguous() for grad in grads[i]) for i in x}
            )
            self.z = self.z + self.mean(d)

    def global_model(self):
        if self.name == "fedexp":
            self.put(self.server, (self.z + self.previous) / 2)
        state = super().global_model()
        self.put(self.server, self.z)
        return state


@pytest.fixture
def given(tmp_path):
    return BASE | {
        "dataset": write_data(tmp_path / "data.npz", UNEQUAL),
        "model": bare,
        "tau": 3,
        "rounds": 3,
    }


def trained(folder, given):
    return torch.load(fedsim.run(**given, out=folder).path / "model.pt")


@pytest.mark.parametrize("algo", FLAGS)
@pytest.mark.parametrize("engine", ["tuned", "plain"])
def test_each_rule_through_a_resume(given, tmp_path, algo, engine):
    given |= FLAGS[algo] | {"algo": algo, "engine": engine, "lr": 0.3, "seed": 1}
    if engine == "plain":
        given |= {"cohort": 3, "workers": 1, "model": bare if algo == "mimelite" else normed}
    fedsim.run(**given | {"rounds": 2}, out=tmp_path / "run")
    run = fedsim.run(resume=tmp_path / "run", rounds=3, workers=1, quiet=True)
    reference = ServerRules(given, tmp_path)
    assert_same(torch.load(run.path / "model.pt"), reference.run())
    if algo == "fedexp" and engine == "tuned":
        assert max(reference.rates) > 1


def test_without_momentum_qfedavg_is_the_papers_rule(given, tmp_path):
    given |= FLAGS["qfedavg"] | {"algo": "qfedavg", "momentum": 0.0, "nesterov": False, "workers": 1}
    assert_same(trained(tmp_path / "run", given), ServerRules(given, tmp_path).run())


@pytest.mark.parametrize(("algo", "off"), [("qfedavg", {"q": 0}), ("mimelite", {"server_momentum": 0})])
def test_turned_off_they_are_fedavg(given, tmp_path, algo, off):
    given |= {"weighting": "uniform", "workers": 1}
    expected = Reference(given | {"algo": "fedavg", "server_lr": 1.0}, tmp_path).run()
    assert_same(trained(tmp_path / "run", given | {"algo": algo} | off), expected)


@pytest.mark.parametrize(
    ("changes", "eps", "factor"),
    [
        (torch.eye(6), 0, 3),
        (torch.eye(6)[:1].repeat(6, 1), 0, 1),
        (torch.eye(6), 1e9, 1),
        (torch.eye(2), 0, 1),
    ],
)
def test_the_factor_of_fedexp(changes, eps, factor):
    algorithm = FedExP(eps=eps)
    server = fedsim.Server(torch.zeros(changes.shape[1]), len(changes), cohort=len(changes))
    clients = fedsim.Clients(changes, changes, changes[:, :1], changes[:, :1])
    algorithm.init(clients, server)
    algorithm.update(server, {name: rows.mean(0) for name, rows in algorithm.send(clients, server).items()})
    torch.testing.assert_close(server.x, factor * changes.mean(0))


def cohorts(folder):
    return [round.clients.tolist() for round in trace.decode((folder / "rounds.csv").read_text())]


def test_power_of_choice_among_all_takes_the_worst(given, tmp_path):
    given |= {"algo": "fedavg", "server_lr": 1.0, "cohort": 2, "select": "power:4", "model": normed}
    found = trained(tmp_path / "run", given)
    reference = ServerRules(given | {"weighting": "uniform"}, tmp_path)
    reference.aggregate = lambda *values: Reference.aggregate(reference, *values)
    for number, cohort in enumerate(cohorts(tmp_path / "run")):
        losses = [reference.whole_loss(i).item() for i in range(4)]
        assert cohort == sorted(np.argsort(losses)[2:])
        reference.local_round(number, cohort)
    assert_same(found, reference.server.state_dict())
    last = fedsim.Run(tmp_path / "run").metrics.iloc[-1]
    model = 8 * sum(value.numel() for value in found.values() if value.is_floating_point())
    assert last.bytes_down == 3 * 4 * model
    assert last.bytes_up == 3 * (2 * model + 4 * 4)


def test_power_of_choice_without_a_choice_samples_by_size(given, tmp_path):
    given |= {"algo": "fedavg", "cohort": 1, "select": "power:1", "rounds": 300, "tau": 1, "workers": 1}
    fedsim.run(**given, out=tmp_path / "run")
    chances = np.array(UNEQUAL) / sum(UNEQUAL)
    counts = np.bincount(np.ravel(cohorts(tmp_path / "run")))
    assert (abs(counts - 300 * chances) < 3 * np.sqrt(300 * chances)).all()


@dataclass(frozen=True)
class LeastRecent(FedAvg):
    """Chooses those that have waited longest, and takes the mean by each of the inbox's three ways."""

    def init(self, clients, server):
        server.state["last"] = -torch.arange(server.clients)

    def select(self, server, candidates):
        return server.state["last"].argsort(stable=True)[: candidates.count]

    def send(self, clients, server):
        return {"id": clients.ids, "delta": clients.x - server.x}

    def aggregate(self, server, inbox):
        server.state["last"][inbox.ids] = server.round + 1
        rows = inbox.rows("delta")
        torch.testing.assert_close(inbox.rows("id"), inbox.ids.double())
        torch.testing.assert_close(inbox.gram("delta"), rows @ rows.T)
        torch.testing.assert_close(inbox.combine("delta", torch.eye(len(inbox))), rows)
        return inbox.mean()


def test_an_algorithm_chooses_its_cohort_and_sees_each_message(given, tmp_path):
    given |= {"cohort": 3, "model": normed, "server_lr": 1.0}
    found = trained(tmp_path / "run", given | {"algo": LeastRecent, "workers": 3})
    assert cohorts(tmp_path / "run") == [[1, 2, 3], [0, 1, 2], [0, 1, 3]]
    reference = Reference(given | {"algo": "fedavg"}, tmp_path)
    for number, cohort in enumerate(cohorts(tmp_path / "run")):
        reference.local_round(number, cohort)
    assert_same(found, reference.server.state_dict())


def test_a_chosen_cohort_resumes_bit_for_bit_on_other_workers(given, tmp_path):
    given |= {"algo": "fedavg", "cohort": 2, "select": "power:3", "deterministic": True, "eval_every": 1}
    whole = fedsim.run(**given | {"workers": 1}, out=tmp_path / "whole")
    half = fedsim.run(**given | {"rounds": 1}, out=tmp_path / "half")
    fedsim.run(resume=half.path, rounds=3, workers=1, quiet=True)
    assert_same_run(half.path, whole.path)


class Shrunk(FedAvg):
    def global_model(self, server):
        return server.x * (1 - 0.5 ** (server.round + 1))


def test_a_resume_that_only_scores_sees_the_last_round(given, tmp_path):
    """As after a stop in the last evaluation."""
    expected = trained(tmp_path / "run", given | {"algo": Shrunk, "workers": 1})
    info = tmp_path / "run" / "run.json"
    info.write_text(info.read_text().replace('"done"', '"interrupted"'))
    (tmp_path / "run" / "model.pt").unlink()
    fedsim.run(resume=tmp_path / "run", algo=Shrunk, quiet=True)
    assert_same(torch.load(tmp_path / "run" / "model.pt"), expected)


class Twice(FedAvg):
    def select(self, server, candidates):
        return torch.tensor([1, 1])


class Renamed(FedAvg):
    def aggregate(self, server, inbox):
        return {"change": inbox.mean()["delta"]}


class WorstOfOwnHeads(FedAvg):
    def personal_layers(self, model):
        return [fedsim.head(model)]

    def select(self, server, candidates):
        return candidates.losses(torch.arange(server.clients)).topk(candidates.count).indices


@pytest.mark.parametrize(
    ("algo", "reason"),
    [(Twice, "distinct ids"), (Renamed, "names and shapes"), (WorstOfOwnHeads, "lacks the layers")],
)
def test_a_wrong_answer_is_named(given, tmp_path, algo, reason):
    with pytest.raises((BadInput, RunFailed), match=reason):
        fedsim.run(**given | {"algo": algo, "cohort": 2, "workers": 1}, out=tmp_path / "run")


PRIVATE = {"dp_clip": 1.0, "dp_noise": 0.0, "cohort": 2}


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"select": "power:3"}, "--cohort"),
        ({"select": "power:1", "cohort": 2}, "from --cohort to --clients"),
        ({"select": "power:4", "cohort": 4}, "below --clients"),
        ({"select": "power", "cohort": 2, "algo": "fedbn"}, "their own"),
        ({"select": "power", "cohort": 2, "algo": Twice}, "leave out --select"),
        ({"algo": Renamed, "aggregate": "median"}, "leave out --aggregate"),
        (PRIVATE | {"select": "power"}, "random cohort"),
        (PRIVATE | {"algo": Twice}, "random cohort"),
        (PRIVATE | {"algo": Renamed}, "privacy accounting"),
    ],
)
def test_refusals(flags, reason):
    with pytest.raises(BadInput, match=reason):
        resolve({"algo": "fedavg"} | flags)
