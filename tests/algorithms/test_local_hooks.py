"""What hooks can do with their clients' data, in real workers, and the slips that are refused."""

import copy

import numpy as np
import pytest
import torch
from objective_reference import COMMON, SKEWED, ObjectiveReference, write_classes
from reference import assert_same, bare, normed
from rig import Rig
from torch import nn
from torch.nn import functional as F

import fedsim
from fedsim import Algorithm, BadInput, RunFailed, head
from fedsim.algorithms.fedavg import FedAvg
from fedsim.algorithms.fedlc import FedLC
from fedsim.algorithms.fedsam import FedSAM
from fedsim.optim.abilities import SimulatorOnly, require_own_loop_can_run

SIZES = np.sum(SKEWED, 1)
PLAIN_DESCENT = {"momentum": 0.0, "weight_decay": 0.0}


@pytest.fixture
def given(tmp_path):
    data = write_classes(tmp_path / "data.npz")
    return COMMON | {"dataset": data, "model": bare, "local_epochs": 1, "workers": 1, "engine": "tuned"}


@pytest.fixture
def run(tmp_path, given):
    return lambda algo, out="run", **flags: fedsim.run(**given | flags, algo=algo, out=tmp_path / out)


def model_of(run):
    return torch.load(run.path / "model.pt")


def kept(run, name):
    rows = torch.load(run.path / "checkpoint.pt")["clients"][f"state/{name}"]
    return torch.stack([row for _, row in sorted(rows.items())])


class ProximalLoss(FedAvg):
    def loss(self, clients, server):
        return clients.batch.forward().loss + 0.15 * (clients.x - server.x).square().sum(1, keepdim=True)


@pytest.mark.parametrize("engine", ["tuned", "plain"])
def test_a_term_in_the_weights_has_its_gradient(tmp_path, given, run, engine):
    reference = ObjectiveReference(given | PLAIN_DESCENT | {"algo": "fedavg"}, tmp_path)
    usual = reference.objective

    def objective(model, *batch):
        pairs = zip(model.parameters(), reference.server.parameters(), strict=True)
        return usual(model, *batch) + 0.15 * sum((own - z.detach()).square().sum() for own, z in pairs)

    reference.objective = objective
    assert_same(model_of(run(ProximalLoss, engine=engine, **PLAIN_DESCENT)), reference.run())


def test_a_further_gradient_is_that_of_the_algorithms_own_loss(tmp_path, given, run):
    class Both(FedSAM, FedLC):
        pass

    reference = ObjectiveReference(given | {"algo": "fedsam", "rho": 0.2}, tmp_path)
    calibrated = ObjectiveReference(given | {"algo": "fedlc", "strength": 0.7}, tmp_path)
    reference.objective = calibrated.objective
    assert_same(model_of(run(Both, rho=0.2, strength=0.7)), reference.run())


def test_a_term_that_forgets_filler_gets_batches_without_any(tmp_path, given, run):
    class Centred(FedAvg):
        def loss(self, clients, server):
            own = clients.batch.forward()
            return own.loss + own.features.mean(1, keepdim=True).square().sum(2)

    reference = ObjectiveReference(given | {"algo": "fedavg"}, tmp_path)
    reference.objective = lambda model, client, x, y: (
        F.cross_entropy(model(x), y) + model[:-1](x).mean(0).square().sum()
    )
    assert_same(model_of(run(Centred)), reference.run())


class Witness(FedAvg):
    """Keeps what it is told."""

    def init(self, clients, server):
        clients.state["facts"] = clients.x.new_zeros(1, 4 + clients.classes)
        clients.state["losses"] = clients.x.new_zeros(1, 3)
        clients.state["progress"] = clients.x.new_zeros(1, 1)
        clients.state["gradient"] = clients.zeros()

    def receive(self, clients, server):
        clients.state["losses"][:, :1] = clients.full_loss(server.x)
        clients.state["gradient"] = clients.full_gradient(server.x)

    def correct(self, clients, server):
        clients.state["progress"] += clients.progress

    def send(self, clients, server):
        counts = [clients.samples, clients.steps, clients.steps_per_epoch, clients.class_counts]
        clients.state["facts"] = torch.cat([clients.ids[:, None], *counts], 1)
        clients.state["losses"][:, 1:] = torch.cat([clients.full_loss(server.x), clients.full_loss()], 1)
        return super().send(clients, server)


@pytest.mark.parametrize(("model", "engine"), [(bare, "tuned"), (normed, "tuned"), (normed, "plain")])
def test_clients_know_their_data(tmp_path, given, run, model, engine):
    flags = {"rounds": 1, "local_epochs": 2, "model": model}
    found = run(Witness, workers=2, engine=engine, **flags)
    per_epoch = -(-SIZES // 8)
    expected = np.column_stack([range(4), SIZES, 2 * per_epoch, per_epoch, SKEWED])
    assert kept(found, "facts").tolist() == expected.tolist()
    assert kept(found, "progress")[:, 0].tolist() == pytest.approx((2 * per_epoch - 1) / 2)

    reference = ObjectiveReference(given | flags | {"algo": "fedavg"}, tmp_path)
    first = copy.deepcopy(reference.server).eval()
    assert_same(model_of(found), reference.run())
    for client in range(4):
        x, y = (values[reference.owners == client] for values in (reference.inputs, reference.labels))
        before, after = (F.cross_entropy(net(x), y) for net in (first, reference.last[client]))
        assert kept(found, "losses")[client].tolist() == pytest.approx([before.item()] * 2 + [after.item()])
        if model is bare:
            # The head's weight and bias are the row's last 39 columns.
            grads = torch.autograd.grad(before, list(first[-1].parameters()))
            flat = torch.cat([grad.flatten() for grad in grads])
            torch.testing.assert_close(kept(found, "gradient")[client, -39:], flat)


class Twin(FedAvg):
    def init(self, clients, server):
        clients.state["v"] = clients.x
        clients.state["statistics"] = clients.statistics

    def correct(self, clients, server):
        v = clients.state["v"]
        v -= clients.lr * clients.batch.gradient(v, clients.state["statistics"])


def test_a_second_model_with_statistics_of_its_own_trains_as_the_first_would_alone(run):
    class Alone(FedAvg):
        def personal_layers(self, model):
            return [model]

    twin = run(Twin, model=normed, **PLAIN_DESCENT)
    alone = run(Alone, "alone", model=normed, **PLAIN_DESCENT)
    own = torch.load(alone.path / "checkpoint.pt")["clients"]
    for name, key in (("v", "own/weights"), ("statistics", "own/buffers")):
        torch.testing.assert_close(kept(twin, name), torch.stack([own[key][client] for client in range(4)]))
    assert_same(model_of(twin), model_of(run("fedavg", "fedavg", model=normed, **PLAIN_DESCENT)))
    assert alone.metrics[["bytes_up", "bytes_down"]].iloc[-1].tolist() == [0, 0]


def test_a_second_batch_has_other_samples_of_the_same_client_wherever_it_trains(given, run):
    class Looking(FedAvg):
        def init(self, clients, server):
            clients.state["seen"] = clients.x.new_zeros(1, 2, 8)

        def correct(self, clients, server):
            batches = clients.batch, clients.second_batch
            first_pixels = torch.stack([batch.data["x"][:, :, 0, 0, 0] for batch in batches], 1)
            clients.state["seen"][:, :, : first_pixels.shape[2]] = first_pixels

    flags = {"local_epochs": None, "tau": 2, "batch_size": 6}
    seen = kept(run(Looking, **flags), "seen")[:, :, :6]
    assert torch.equal(seen, kept(run(Looking, "apart", workers=2, wave=1, **flags), "seen")[:, :, :6])
    data = np.load(given["dataset"])
    for client, (first, second) in enumerate(seen.tolist()):
        assert len(set(second)) == 6 and first != second
        assert set(second) <= set(data["x_train"][data["client"] == client, 0, 0, 0].tolist())


class Elsewhere(FedAvg):
    """FedAvg on a model that lies in the server's state."""

    def init(self, clients, server):
        server.state["model"] = server.x

    def receive(self, clients, server):
        clients.x = server.state["model"].expand_as(clients.x)

    def send(self, clients, server):
        return {"delta": clients.x - server.state["model"]}

    def update(self, server, mean):
        server.state["model"] += mean["delta"]
        server.x = -server.state["model"]


def test_clients_start_from_what_they_receive_and_pay_only_for_that(run):
    found = run(Elsewhere)
    expected = run("fedavg", "fedavg")
    assert_same({key: -value for key, value in model_of(found).items()}, model_of(expected))
    assert found.metrics.bytes_down.tolist() == expected.metrics.bytes_down.tolist()


def test_logged_values_become_columns_and_outlast_a_resume(run):
    class Logging(FedAvg):
        def loss(self, clients, server):
            own = clients.batch.forward()
            clients.log("twice", 2 * own.loss)
            clients.log("size", clients.samples)
            return own.loss

        def update(self, server, mean):
            server.log("length", mean["delta"].norm())
            if server.round == 1:
                server.log("once", 7)
            super().update(server, mean)

    half = run(Logging, rounds=2, eval_every=1, workers=2)
    before = model_of(half)
    whole = fedsim.run(resume=half.path, algo=Logging, model=bare, rounds=3, workers=1, quiet=True)
    metrics = whole.metrics[1:]
    assert metrics.train_twice.tolist() == pytest.approx((2 * metrics.train_loss).tolist(), abs=1e-5)
    assert metrics.train_size.tolist() == pytest.approx([SIZES @ SIZES / SIZES.sum()] * 3)
    assert metrics.once.fillna(0).tolist() == [0, 7, 0]
    moved = torch.cat([(value - before[key]).flatten() for key, value in model_of(whole).items()])
    assert metrics.length.iloc[-1] == pytest.approx(moved.norm().item())


def wide(input_shape, classes):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(32, 512), nn.Linear(512, 512), nn.Linear(512, classes)
    ).double()


@pytest.mark.parametrize("algo", ["moon", "fedntd", ProximalLoss, Twin])
def test_wide_layers_whose_rows_may_be_stale(run, algo):
    flags = PLAIN_DESCENT | {"model": wide, "rounds": 2, "wave": 4}
    assert_same(model_of(run(algo, **flags)), model_of(run(algo, "plain", **flags | {"wave": 1})))


def test_a_hook_that_reads_stale_rows_only_later_is_stopped(run):
    class Later(Twin):
        def correct(self, clients, server):
            super().correct(clients, server)
            if clients.step.max() > 1:
                clients.grad *= 2

    with pytest.raises((BadInput, RunFailed), match=r"uses clients.grad only at some steps"):
        run(Later, **PLAIN_DESCENT)


def of_frozen_passes_only(self, clients, server):
    near = clients.batch.forward(clients.x).features - clients.batch.forward(server.x).features
    return clients.batch.forward().loss + near.square().sum(2)


def beside_a_live_term(self, clients, server):
    own = clients.batch.forward()
    received = clients.batch.forward(server.x)
    return 0.5 * own.loss + own.features.square().mean(2) + 0.1 * received.features.square().mean(2)


def beside_changed_logits(self, clients, server):
    total = clients.batch.loss(2 * clients.batch.forward().output)
    total -= (clients.x.detach() - server.x).square().sum(1, keepdim=True)
    return total / 2


def keeps_the_graph(self, clients, server):
    clients.state["s"] += clients.batch.forward().features.sum((1, 2))[:, None]
    return clients.batch.forward().loss


def declare(self, clients, server):
    clients.state["s"] = clients.x.new_zeros(1, 1)


@pytest.mark.parametrize(
    ("hook", "function", "message"),
    [
        ("loss", of_frozen_passes_only, "adds a term that has no gradient"),
        ("loss", beside_a_live_term, "adds a term that has no gradient"),
        ("loss", beside_changed_logits, "adds a term that has no gradient"),
        ("loss", lambda self, clients, server: clients.batch.forward(clients.x).loss, "has no gradient"),
        ("loss", lambda self, clients, server: clients.batch.forward().loss.mean(), "a loss for each sample"),
        ("loss", lambda self, clients, server: clients.batch.gradient(server.x), "cannot call gradient"),
        ("loss", keeps_the_graph, "call .detach"),
        ("correct", lambda self, clients, server: clients.batch.forward(), "only `loss` has"),
        ("correct", lambda self, clients, server: clients.batch.gradient(clients.x.T), "like clients.x"),
        ("correct", lambda self, clients, server: server.log("a", 1), "outside `update`"),
        ("correct", lambda self, clients, server: clients.columns("*.wieght"), "fits '\\*.wieght'"),
        ("send", lambda self, clients, server: clients.batch, "only during a step"),
        ("init", lambda self, clients, server: clients.class_counts, "differs between clients"),
        ("receive", lambda self, clients, server: server.x, "assign it instead"),
        ("update", lambda self, server, mean: server.log("test_acc", 1), "fedsim's own columns"),
        ("update", lambda self, server, mean: server.log("a", mean["delta"]), "takes one number"),
        ("local_model", lambda self, clients, server: clients.x.mul_(2), "changes the clients"),
        ("local_model", lambda self, clients, server: server.x, "weights like clients.x"),
        ("personal_layers", lambda self, model: ["fc"], "the model's own modules"),
    ],
)
def test_slips_are_refused_before_a_run(tmp_path, hook, function, message):
    algorithm = type("Mine", (Algorithm,), {"init": declare, hook: function})
    with pytest.raises(BadInput, match=message):
        Rig(tmp_path, algo=algorithm, model="mlp")


def test_constants_within_terms_that_have_a_gradient_are_let_through(tmp_path):
    class Mine(FedAvg):
        def loss(self, clients, server):
            own = clients.batch.forward()
            received = clients.batch.forward(server.x)
            q = received.output.softmax(2)
            divergence = (q * q.log()).sum(2) - (q * own.output.log_softmax(2)).sum(2)
            excess = own.loss - received.loss
            not_yet = torch.zeros_like(own.loss)
            return sum([own.loss, divergence, excess.relu(), excess * excess, not_yet])

    assert Rig(tmp_path, algo=Mine, model="mlp").state.server.hook_facts.ignores_filler


class HeadFirst(nn.Module):
    def __init__(self, input_shape, classes):
        super().__init__()
        self.out = nn.Linear(4, classes)
        self.hidden = nn.Linear(int(np.prod(input_shape)), 4)

    def forward(self, x):
        return self.out(self.hidden(x.flatten(1)))


class OwnHead(FedAvg):
    def personal_layers(self, model):
        return [head(model)]


@pytest.mark.parametrize("algo", ["moon", OwnHead])
def test_a_head_that_is_not_defined_last_is_not_mistaken(tmp_path, algo):
    with pytest.raises(BadInput, match="hidden, for its head, but out runs last"):
        Rig(tmp_path, algo=algo, model=HeadFirst)


def test_layers_are_kept_by_their_place(tmp_path):
    layout = Rig(tmp_path, algo=OwnHead, model="mlp").layout
    assert layout.size["weights"] - layout.shared["weights"] == 200 * 3 + 3


def test_a_users_own_loop_refuses_by_name():
    require_own_loop_can_run(OwnHead())
    with pytest.raises(SimulatorOnly, match=r"FedLC has a loss of its own \(`loss`\), which fedsim.optim"):
        require_own_loop_can_run(FedLC())
