"""Personalised algorithms and the two baselines, against the float64 reference and their identities."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from reference import BASE, UNEQUAL, Reference, assert_same, bare, normed, write_data
from running import assert_same_run
from torch import nn
from torch.nn.utils import parameters_to_vector

import fedsim
from fedsim.algorithms.central import Central
from fedsim.errors import BadInput
from fedsim.experiment.batches import Batches
from fedsim.experiment.plan import Plan
from fedsim.optim.abilities import require_own_loop_can_run
from fedsim.settings.run import resolve
from fedsim.startup.build import build_model
from fedsim.util.seeding import derive, reseeded, stream

FLAGS = {
    "fedper": {},
    "lgfedavg": {},
    "fedrep": {"head_epochs": 2, "clip_grad": 0.9},
    "fedbabu": {"finetune": 2, "finetune_lr": 0.03},
    "ditto": {"lam": 0.7},
    "pfedme": {"lam": 3.0, "inner": 2, "personal_lr": 0.05},
    "perfedavg": {"alpha": 0.1},
    "apfl": {"alpha": 0.4, "adaptive": True},
    "ifca": {"clusters": 3},
    "local": {},
}
HEAD = ("fedper", "fedrep", "fedbabu")
SECOND_MODEL = ("ditto", "pfedme", "apfl")
PLAIN_SGD = {"momentum": 0.0, "weight_decay": 0.0}


def drawn(shape, classes):
    """`normed`, with weights that follow the seed."""
    layers = nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)
    return nn.Sequential(*layers).double()


class Personal(Reference):
    """`final` gives the model that each client is scored with."""

    def __init__(self, given, scratch):
        super().__init__(given, scratch)
        self.second = {}
        self.parts = dict.fromkeys(range(self.n), given.get("alpha"))

    def shared(self, model):
        if self.name in HEAD:
            return list(model)[:-1]
        return {"lgfedavg": list(model)[-1:], "local": []}.get(self.name, list(model))

    def vector(self, model):
        return super().vector(model) if self.shared(model) else torch.zeros(0)

    def put(self, model, vector):
        if len(vector):
            super().put(model, vector)

    def own_samples(self, i):
        return np.flatnonzero(np.repeat(np.arange(self.n), self.sizes) == i)

    def gradient(self, model, batch):
        self.backward(model, batch)
        return parameters_to_vector(weight.grad.contiguous() for weight in model.parameters())

    def gradient_at(self, model, x, batch, keep_statistics=False):
        other = copy.deepcopy(model)
        self.put(other, x)
        grad = self.gradient(other, batch)
        if keep_statistics:
            for mine, theirs in zip(model.buffers(), other.buffers(), strict=True):
                mine.copy_(theirs)
        return grad

    def train(self, number, i):
        s = self.s
        model = self.models[i]
        self.download(i)
        if self.name == "pfedme" or i not in self.second:
            self.second[i] = copy.deepcopy(model)
        batches = self.samples(number, i)
        head_steps = len(batches) * s.head_epochs // (s.head_epochs + 1) if self.name == "fedrep" else 0
        for step, batch in enumerate(batches):
            if step in (0, head_steps):
                trained = model[-1] if step < head_steps else model[:-1]
                optimizer = self.optimizer(trained if self.name in ("fedrep", "fedbabu") else model)
            lr = optimizer.param_groups[0]["lr"] = self.rate(number, step, len(batches))
            grad = self.corrected(i, self.gradient(model, batch), batch, lr, number, step, len(batches))
            for weight, piece in self.pieces(model, grad) if grad is not None else ():
                weight.grad = piece.clone()
            if s.clip_grad:
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], s.clip_grad)
            optimizer.step()

    def corrected(self, i, grad, batch, lr, number, step, steps):
        s = self.s
        x = self.vector(self.models[i])
        second = self.second[i]
        v = self.vector(second)
        if self.name == "ditto":
            self.put(second, v - lr * (self.gradient_at(second, v, batch, True) + s.lam * (v - self.z)))
        elif self.name == "apfl":
            a = self.parts[i]
            g = self.gradient_at(second, a * v + (1 - a) * x, batch, True)
            self.put(second, v - lr * a * g)
            self.parts[i] = float((a - lr * (v - x) @ g).clamp(0, 1)) if s.adaptive else a
        elif self.name == "pfedme":
            for inner in range(s.inner):
                v = v - s.personal_lr * (self.gradient_at(second, v, batch, inner == 0) + s.lam * (v - x))
            self.put(second, v)
            return s.lam * (x - v)
        elif self.name == "perfedavg":
            order = stream(s.seed, "second batches", i, number, 0).permutation(self.own_samples(i))
            other = np.resize(order, (steps, s.batch_size))[step, : len(batch)]
            return self.gradient_at(self.models[i], x - s.alpha * grad, other)
        return None

    def aggregate(self, x, reach, lr):
        self.z = self.z + self.mean({i: x[i] - self.z for i in x})

    def final(self, i):
        self.download(i)
        model = self.models[i]
        if self.name in SECOND_MODEL and i in self.second:
            model = copy.deepcopy(self.second[i])
            if self.name == "apfl":
                self.put(model, self.parts[i] * self.vector(model) + (1 - self.parts[i]) * self.z)
        if self.name == "perfedavg":
            self.put(model, self.z - self.s.alpha * self.gradient(model, self.own_samples(i)))
        if getattr(self.s, "finetune", 0):
            self.finetune(model, i)
        return model

    def finetune(self, model, i):
        plan = self.experiment.plan
        one_pass = replace(
            plan.settings, tau=None, local_epochs=1, seed=derive(self.s.seed, "finetune") % 2**32
        )
        batches = Batches(Plan(one_pass, plan.rate, plan.sizes), self.experiment.members)
        optimizer = self.optimizer(model)
        optimizer.param_groups[0]["lr"] = self.s.finetune_lr
        for epoch in range(self.s.finetune):
            draws = batches.draws(epoch, np.array([i]), self.s.batch_size)
            for samples, size in zip(draws.sample[:, 0], draws.sizes[:, 0], strict=True):
                self.backward(model, samples[:size])
                optimizer.step()


class Clustered(Personal):
    def __init__(self, given, scratch):
        super().__init__(given | {"model": normed}, scratch)
        experiment = replace(self.experiment, settings=resolve(given))
        self.clusters = [build_model(experiment)]
        for number in range(1, given["clusters"]):
            seed = derive(given["seed"], "another model", number) % 2**32
            with reseeded(seed):
                self.clusters.append(build_model(experiment, seed))

    def best(self, i):
        own = self.own_samples(i)
        loss = nn.functional.cross_entropy
        return np.argmin(
            [loss(model.eval()(self.inputs[own]), self.labels[own]).item() for model in self.clusters]
        )

    def local_round(self, number, cohort):
        chosen = {i: self.best(i) for i in cohort}
        for cluster in set(chosen.values()):
            self.server = self.clusters[cluster]
            self.z = self.vector(self.server)
            super().local_round(number, [i for i in cohort if chosen[i] == cluster])

    def final(self, i):
        return self.clusters[self.best(i)]


@pytest.fixture
def given(tmp_path):
    path = write_data(tmp_path / "data.npz", UNEQUAL)
    np.savez(path, **np.load(path), client_test=np.arange(30) % 4)
    own = {"dataset": path, "model": normed, "tau": 2, "rounds": 3, "workers": 1, "schedule": "constant"}
    return BASE | own | {"weighting": "samples", "keep_momentum": False}


def saved(run, name="model.pt"):
    return torch.load(run.path / name)


def own_state(run, client):
    """With BatchNorm's counter left out, which a second model shares with the first."""
    state = saved(run) | saved(run, "model_personal.pt").get(str(client), {})
    return {key: value for key, value in state.items() if value.is_floating_point()}


def assert_clients_match(run, reference):
    data = np.load(reference.s.dataset)
    inputs = torch.tensor(data["x_test"]).double()
    labels = torch.tensor(data["y_test"])
    outputs = torch.empty(len(labels), 3, dtype=torch.float64)
    for i in reference.trained:
        model = reference.final(i).eval()
        expected = {key: value for key, value in model.state_dict().items() if value.is_floating_point()}
        assert_same(own_state(run, i), expected)
        outputs[data["client_test"] == i] = model(inputs[data["client_test"] == i]).detach()
    assert len(reference.trained) == 4
    last = run.metrics.iloc[-1]
    assert last.personal_loss == pytest.approx(nn.functional.cross_entropy(outputs, labels).item(), rel=1e-5)
    assert last.personal_acc == pytest.approx(100 * (outputs.argmax(1) == labels).sum().item() / 30, abs=1e-3)


@pytest.mark.parametrize("algo", FLAGS)
@pytest.mark.parametrize("engine", ["tuned", "plain"])
def test_each_rule(given, tmp_path, algo, engine):
    """On one engine with steps, on two workers and through a resume. On the other with passes of a cohort."""
    given |= FLAGS[algo] | {"algo": algo, "engine": engine}
    given["model"] = {"ifca": drawn, "perfedavg": bare}.get(algo, normed)
    if engine == "tuned":
        fedsim.run(**given | {"rounds": 1, "workers": 2}, out=tmp_path / "run")
        run = fedsim.run(resume=tmp_path / "run", rounds=3, workers=1, quiet=True)
    else:
        given |= {"tau": None, "local_epochs": 1, "cohort": 3}
        run = fedsim.run(**given, out=tmp_path / "run")
    reference = (Clustered if algo == "ifca" else Personal)(given, tmp_path)
    reference.run()
    assert_clients_match(run, reference)


@pytest.mark.parametrize("optimizer", [{"optimizer": "adamw", "lr": 0.01}, PLAIN_SGD])
def test_fedrep_under_other_optimizers(given, tmp_path, optimizer):
    given |= optimizer | {"algo": "fedrep", "head_epochs": 1, "tau": None, "local_epochs": 1, "model": bare}
    reference = Personal(given, tmp_path)
    reference.run()
    assert_clients_match(fedsim.run(**given, out=tmp_path / "run"), reference)


def as_algorithm(given, scratch, algo, **flags):
    reference = Personal(given | {"algo": algo} | flags, scratch)
    reference.run()
    return reference


@pytest.mark.parametrize(
    "flags",
    [
        {"algo": "fedper", "head_layers": 0},
        {"algo": "lgfedavg", "shared": 9},
        {"algo": "fedavg", "finetune": 0},
        {"algo": "ifca", "clusters": 1},
    ],
    ids=lambda flags: flags["algo"],
)
def test_these_are_fedavg(given, tmp_path, flags):
    run = fedsim.run(**given | flags, out=tmp_path / "run")
    assert_same(saved(run), as_algorithm(given, tmp_path, "fedavg").server.state_dict())
    assert run.metrics.personal_acc.iloc[-1] == pytest.approx(run.metrics.test_acc.iloc[-1])


@pytest.mark.parametrize(
    "flags",
    [
        {"algo": "fedper", "head_layers": 9},
        {"algo": "lgfedavg", "shared": 0},
        {"algo": "ditto", "lam": 0},
        {"algo": "apfl", "alpha": 1},
    ],
    ids=lambda flags: flags["algo"],
)
def test_these_are_local(given, tmp_path, flags):
    given |= PLAIN_SGD
    assert_clients_match(
        fedsim.run(**given | flags, out=tmp_path / "run"), as_algorithm(given, tmp_path, "local")
    )


def test_a_second_model_leaves_fedavgs_bits_alone(given, tmp_path):
    runs = [
        fedsim.run(**given | flags, out=tmp_path / flags["algo"])
        for flags in ({"algo": "fedavg"}, {"algo": "ditto"}, {"algo": "apfl", "alpha": 0})
    ]
    for run in runs[1:]:
        assert_same(saved(run), saved(runs[0]), tolerance=0)
    assert torch.equal(own_state(runs[2], 1)["0.weight"], saved(runs[0])["0.weight"])


def test_local_is_separate_runs_that_send_nothing(given, tmp_path):
    del given["keep_momentum"]
    run = fedsim.run(**given, algo="local", out=tmp_path / "run")
    reference = Personal(given | {"algo": "local"}, tmp_path)
    for i, (model, optimizer) in enumerate(zip(reference.models, reference.optimizers, strict=True)):
        for batch in (batch for number in range(3) for batch in reference.samples(number, i)):
            reference.backward(model, batch)
            optimizer.step()
        assert_same(saved(run, "model_personal.pt")[str(i)], model.state_dict())
    assert run.metrics.bytes_up.iloc[-1] == run.metrics.bytes_down.iloc[-1] == 0


def test_fedrep_without_head_epochs_is_fedbabu_whose_head_never_moves(given, tmp_path):
    fedrep = fedsim.run(**given, algo="fedrep", head_epochs=0, out=tmp_path / "rep")
    fedbabu = fedsim.run(**given, algo="fedbabu", finetune=0, out=tmp_path / "babu")
    assert_same(saved(fedrep), saved(fedbabu), tolerance=0)
    assert torch.equal(own_state(fedbabu, 2)["4.weight"], normed()[4].weight)


def test_pfedme_with_one_inner_step_is_fedavg_and_without_a_pull_stays(given, tmp_path):
    given |= PLAIN_SGD | {"tau": 1, "model": bare}
    run = fedsim.run(**given, algo="pfedme", inner=1, lam=4, personal_lr=0.1, out=tmp_path / "run")
    assert_same(saved(run), as_algorithm(given, tmp_path, "fedavg", lr=0.05 * 4 * 0.1).server.state_dict())
    assert_same(saved(fedsim.run(**given, algo="pfedme", lam=0, out=tmp_path / "still")), bare().state_dict())


class Quadratics:
    """Stands in for clients whose losses are H * (w - o)^2 / 2."""

    curvature = torch.tensor([[1.0], [4.0]], dtype=torch.float64)
    optimum = torch.tensor([[3.0], [-1.0]], dtype=torch.float64)

    def __init__(self, algo, **flags):
        self.algorithm = resolve({"algo": algo} | flags).algorithm
        self.server = fedsim.Server(torch.tensor([0.5], dtype=torch.float64), 2)
        self.batch = self.second_batch = self
        self.x = self.server.x.repeat(2, 1)
        self.lr = torch.full_like(self.x, 0.05)
        self.state = {"v": self.x.clone(), "statistics": None}

    def gradient(self, x, statistics=None):
        return self.curvature * (x - self.optimum)

    def look_along(self, size):
        self.grad = self.gradient(self.x + size * self.grad)

    def descend(self, x, lr, statistics, towards, pull):
        x -= lr * (self.gradient(x, statistics) + pull * (x - towards))

    def correct(self):
        self.grad = self.gradient(self.x)
        self.algorithm.correct(self, self.server)


def test_ditto_on_a_quadratic():
    clients = Quadratics("ditto", lam=2.0)
    for _ in range(300):
        clients.correct()
    expected = (clients.curvature * clients.optimum + 2 * clients.server.x) / (clients.curvature + 2)
    torch.testing.assert_close(clients.state["v"], expected)


def test_pfedme_on_a_quadratic():
    clients = Quadratics("pfedme", lam=2.0, inner=40, personal_lr=0.2)
    for _ in range(60):
        clients.correct()
        clients.x -= 0.5 * clients.grad.mean(0)
    weights = clients.curvature / (clients.curvature + 2)
    torch.testing.assert_close(clients.x[0, 0], (weights * clients.optimum).sum() / weights.sum())


def test_perfedavg_on_a_quadratic():
    clients = Quadratics("perfedavg", alpha=0.1)
    clients.correct()
    torch.testing.assert_close(clients.grad, (1 - 0.1 * clients.curvature) * clients.gradient(clients.x))


def test_ifca_downloads_every_model_and_uploads_one(given, tmp_path):
    given |= {"model": "linear", "rounds": 1}
    last = fedsim.run(**given, algo="ifca", clusters=3, out=tmp_path / "run").metrics.iloc[-1]
    weights = 32 * 3 + 3
    assert last.bytes_up == 4 * 4 * (weights + 1)
    assert last.bytes_down == 4 * 3 * 4 * weights


def test_compression_leaves_the_statistics_of_ifcas_models_whole(given, tmp_path):
    given |= {"algo": "ifca", "model": drawn, "rounds": 1}
    whole = saved(fedsim.run(**given, out=tmp_path / "whole"))
    sparse = saved(fedsim.run(**given, compress="topk:0.1", out=tmp_path / "sparse"))
    assert torch.equal(sparse["1.running_var"], whole["1.running_var"])
    assert not torch.equal(sparse["0.weight"], whole["0.weight"])


def test_a_fine_tuned_run_that_is_made_longer_is_the_longer_run(given, tmp_path):
    given |= {"algo": "fedavg", "finetune": 1, "eval_every": 1}
    fedsim.run(**given | {"rounds": 2}, out=tmp_path / "run")
    longer = fedsim.run(resume=tmp_path / "run", rounds=3, quiet=True)
    assert_same_run(longer.path, fedsim.run(**given, out=tmp_path / "whole").path)


def test_nothing_adapts_on_test_data(given, tmp_path):
    given |= {"algo": "perfedavg", "finetune": 1}
    before = saved(fedsim.run(**given, out=tmp_path / "before"), "model_personal.pt")
    data = dict(np.load(given["dataset"]))
    np.savez(given["dataset"], **data | {"x_test": -data["x_test"], "y_test": data["y_test"][::-1]})
    after = saved(fedsim.run(**given, out=tmp_path / "after"), "model_personal.pt")
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_users_own_loop_cannot_pool_the_data():
    with pytest.raises(BadInput, match="Central pools the clients' data"):
        require_own_loop_can_run(Central())


def test_central_is_one_run_on_the_pooled_data_with_the_clients_work(given, tmp_path):
    given |= {"algo": "central", "keep_momentum": True, "batch_size": 4, "tau": 3, "cohort": 2}
    run = fedsim.run(**given, out=tmp_path / "run")
    reference = Reference(given, tmp_path)
    batches = [batch for number in range(3) for batch in reference.samples(number, 0)]
    for batch in batches:
        reference.backward(reference.server, batch)
        reference.joint.step()
    assert_same(saved(run), reference.server.state_dict())
    last = run.metrics.iloc[-1]
    assert last.samples == len(np.unique(batches)) == 3 * 2 * 3 * 4
    assert last.bytes_up == last.bytes_down == 0
    assert 0 <= last.client_acc_worst <= last.client_acc


@pytest.mark.parametrize(
    "flags",
    [
        {"algo": "central", "dp_clip": 1.0, "dp_noise": 0.0},
        {"algo": "ifca", "dp_clip": 1.0, "dp_noise": 0.0},
        {"algo": "fedper", "dp_clip": 1.0, "dp_noise": 0.0},
        {"algo": "central", "finetune": 1},
        {"algo": "fedproto", "compress": "topk:0.1"},
        {"algo": "fedproto", "faulty": 0.5},
        *({"algo": algo, "optimizer": "adamw"} for algo in ("ditto", "apfl", "qfedavg", "mimelite")),
    ],
)
def test_refusals(flags):
    with pytest.raises(BadInput, match=flags["algo"]):
        resolve(flags)
