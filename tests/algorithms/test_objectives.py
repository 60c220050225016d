"""The algorithms that change the local objective, in real workers, against a float64 reference."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from objective_reference import (
    COMMON,
    OBJECTIVES,
    SKEWED,
    ObjectiveReference,
    features_and_logits,
    write_classes,
)
from reference import assert_same, bare, normed
from torch import nn

import fedsim
from fedsim.algorithm import Server
from fedsim.algorithms.feddecorr import FedDecorr
from fedsim.algorithms.fedntd import FedNTD
from fedsim.algorithms.fedproto import FedProto
from fedsim.algorithms.fedsam import FedSAM
from fedsim.algorithms.moon import Moon
from fedsim.evaluation.per_client import PerClient

EVEN = ((4, 4, 4), (6, 6, 6))


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self.count = itertools.count()

    def given(self, algo, counts=SKEWED, **flags):
        data = write_classes(self.folder / f"{next(self.count)}.npz", counts)
        length = {} if "tau" in flags else {"local_epochs": 2}
        weighting = {"weighting": "uniform"} if algo == "fedproto" else {}
        usual = {"algo": algo, "dataset": data, "model": bare, "workers": 1, "engine": "tuned"}
        return COMMON | usual | length | weighting | OBJECTIVES.get(algo, {}) | flags

    def run(self, given):
        return fedsim.run(**given, out=self.folder / str(next(self.count)))

    def model(self, algo, **flags):
        return torch.load(self.run(self.given(algo, **flags)).path / "model.pt")

    def assert_follows_reference(self, run, given):
        reference = ObjectiveReference(given, self.folder)
        expected = reference.run()
        if given["algo"] != "fedproto":
            assert_same(torch.load(run.path / "model.pt"), expected)
            return reference
        personal = torch.load(run.path / "model_personal.pt")
        for client in reference.trained:
            assert_same(personal[str(client)], reference.models[client].state_dict())
        prototypes = torch.load(run.path / "checkpoint.pt")["server"]["prototypes"]
        assert_same(dict(enumerate(prototypes)), reference.prototypes)
        return reference


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


@pytest.mark.parametrize("algo", OBJECTIVES)
def test_a_wave_with_filler_and_plain_descent(lab, algo):
    given = lab.given(algo, momentum=0.0, weight_decay=0.0)
    lab.assert_follows_reference(lab.run(given), given)


@pytest.mark.parametrize("algo", OBJECTIVES)
def test_a_clipped_cohort_with_batch_norm_resumed_on_the_other_engine(lab, algo):
    given = lab.given(algo, model=normed, cohort=3, clip_grad=0.8, workers=2, rounds=4)
    half = lab.run(given | {"rounds": 2})
    whole = fedsim.run(resume=half.path, model=normed, rounds=4, engine="plain", workers=1, quiet=True)
    assert whole.info["engine"] == "plain"
    lab.assert_follows_reference(whole, given)


def test_adaptive_sam(lab):
    given = lab.given("fedsam", model=normed, adaptive=True, rho=0.7, eta=0.2, tau=3)
    lab.assert_follows_reference(lab.run(given), given)


def two_classes(input_shape=None, classes=None):
    return nn.Sequential(nn.Flatten(), nn.Linear(32, 5), nn.Tanh(), nn.Linear(5, 2)).double()


@pytest.mark.parametrize(
    ("common", "others"),
    [
        (
            {},
            {
                "moon": {"mu": 0},
                "fedsam": {"rho": 0},
                "fedlc": {"strength": 0},
                "fedrs": {"alpha": 1},
                "fedntd": {"beta": 0},
                "feddecorr": {"beta": 0},
            },
        ),
        ({"counts": EVEN, "tau": 1}, {"fedlc": {}, "fedrs": {}, "fedntd": {}}),
        ({"counts": ((3, 9), (8, 2)), "model": two_classes}, {"fedntd": {}}),
    ],
    ids=["switched off", "even classes and one step", "two classes"],
)
def test_equals_fedavg(lab, common, others):
    expected = lab.model("fedavg", **common)
    for algo, flags in others.items():
        assert_same(lab.model(algo, **common, **flags), expected)


@pytest.mark.parametrize("flags", [{"lam": 0}, {"rounds": 1}], ids=str)
def test_fedproto_without_its_term_trains_each_client_alone(lab, flags):
    given = lab.given("fedproto", **flags)
    run = lab.run(given)
    lab.assert_follows_reference(run, given | {"lam": 0})
    last = run.metrics.iloc[-1]
    # Three prototypes of 12 features, and whether each exists. No weight is charged.
    assert last.bytes_up == last["round"] * 4 * (3 * 12 + 3) * 8
    assert last.bytes_down == last["round"] * 4 * (3 * 12 * 8 + 3)


def test_fedproto_is_scored_by_its_prototypes(lab):
    given = lab.given("fedproto", lr=0.002)
    run = lab.run(given)
    reference = lab.assert_follows_reference(run, given)
    data = np.load(given["dataset"])
    owners = PerClient(reference.experiment).owners(reference.experiment.dataset.test)
    prototypes = torch.stack([reference.prototypes[label] for label in range(3)])
    by_prototype, by_head = [], []
    for x, y, owner in zip(torch.tensor(data["x_test"]).double(), data["y_test"], owners, strict=True):
        features, logits = features_and_logits(reference.models[owner], x[None])
        by_prototype.append(torch.cdist(features, prototypes).argmin() == y)
        by_head.append(logits.argmax() == y)
    assert sum(by_prototype) != sum(by_head)
    assert run.metrics.personal_acc.iloc[-1] == pytest.approx(100 * np.mean(by_prototype))


def test_fedproto_predicts_the_nearest_prototype_that_exists():
    generator = torch.Generator().manual_seed(0)
    prototypes, features = torch.randn(5, 7, generator=generator), torch.randn(200, 7, generator=generator)
    known = torch.tensor([True, False, True, True, False])
    state = {"prototypes": prototypes * known[:, None], "known": known[:, None]}
    scores = FedProto().classify(Server(torch.zeros(0), 1, state=state), features)
    assert torch.equal(scores.argmax(1), torch.cdist(features, prototypes).where(known, math.inf).argmin(1))


def term(algorithm, own, frozen=None, **clients):
    """What `loss` adds for one client whose passes give these [batch, width] features or logits."""

    def forward(x=None, statistics=None):
        values = (own if x is None else frozen)[None]
        return SimpleNamespace(output=values, features=values, loss=0)

    real = torch.ones(1, len(own), dtype=torch.bool)
    batch = SimpleNamespace(forward=forward, real=real, data={"y": torch.arange(len(own))[None]})
    return algorithm.loss(SimpleNamespace(batch=batch, **clients), Server(torch.zeros(1), 1)).mean()


def normal(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape), requires_grad=True)


def test_moons_term_is_constant_where_the_last_model_is_the_global_one():
    own = normal(4, 6)
    state = {"last": 0, "statistics": 0, "has_trained": 1}
    found = term(Moon(mu=5), own, normal(4, 6, seed=1).detach(), state=state)
    assert found.item() == pytest.approx(5 * math.log(2))
    assert not torch.autograd.grad(found, own)[0].any()


def test_fedntds_term_has_no_gradient_on_the_true_class():
    own = normal(4, 4)
    (grad,) = torch.autograd.grad(term(FedNTD(), own, normal(4, 4, seed=1).detach(), classes=4), own)
    assert torch.equal(grad == 0, torch.eye(4, dtype=torch.bool))


def test_feddecorrs_term_for_uncorrelated_and_for_identical_features():
    uncorrelated = torch.tensor([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]).double()
    assert term(FedDecorr(beta=1), uncorrelated).item() == pytest.approx(0, abs=1e-12)
    assert term(FedDecorr(beta=1), normal(8, 1).expand(8, 5)).item() == pytest.approx(7**2 / 8)


def test_adaptive_sam_on_a_quadratic():
    def gradient(w):
        return 3 * (w - 2)

    x = torch.tensor([[5.0], [-1.0], [2.0]])
    clients = SimpleNamespace(x=x, grad=gradient(x), batch=SimpleNamespace(gradient=gradient))
    clients.columns = lambda pattern: torch.tensor([True])
    FedSAM(rho=0.25, adaptive=True, eta=1).correct(clients, None)
    torch.testing.assert_close(clients.grad, gradient(x) + 3 * 0.25 * (x.abs() + 1) * (x - 2).sign())
