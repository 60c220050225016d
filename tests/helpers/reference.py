"""Every algorithm again, written from its rule with one nn.Module and one torch optimizer for each client.

Only the batches and the cohorts come from fedsim; test_batches.py and test_plan.py test those.
"""

import copy
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from fedsim.experiment.batches import Batches
from fedsim.experiment.experiment import build_experiment
from fedsim.settings.run import resolve

# Spelled out, so that a change to a default cannot change what is tested.
FLAGS = {
    "sync": {},
    "localsgd": {"gmf": 0.5},
    "overlap": {"alpha": 0.6, "gmf": 0.7},
    "easgd": {},
    "cocod": {},
    "postlocal": {"switch_epoch": 1.0, "gmf": 0.0},
    "diloco": {"optimizer": "adamw", "lr": 0.01, "outer_lr": 0.7, "outer_momentum": 0.9},
    "fedavg": {"server_lr": 0.8},
    "fedavgm": {"server_lr": 0.8, "server_momentum": 0.6},
    "fedprox": {"server_lr": 1.0, "mu": 0.3},
    "scaffold": {"server_lr": 1.0},
    "fednova": {"server_lr": 1.0},
    "fedadam": {"server_lr": 0.02, "beta1": 0.9, "beta2": 0.99, "eps": 1e-3},
    "fedyogi": {"server_lr": 0.02, "beta1": 0.9, "beta2": 0.99, "eps": 1e-3},
    "fedadagrad": {"server_lr": 0.05, "beta1": 0.0, "eps": 1e-3},
    "feddyn": {"server_lr": 1.0, "alpha": 0.2},
    "fedbn": {"server_lr": 1.0},
}
OVERLAPPED = ("overlap", "easgd", "cocod")
FEDERATED = tuple(name for name in FLAGS if name.startswith("fed") or name == "scaffold")
UNEQUAL, EQUAL = (6, 19, 26, 45), (24, 24, 24, 24)
BASE = {
    "partition": "natural",
    "batch_size": 8,
    "rounds": 5,
    "optimizer": "sgd",
    "lr": 0.05,
    "momentum": 0.9,
    "nesterov": True,
    "weight_decay": 0.01,
    "schedule": "1.3 0.5",
    "warmup_epochs": 0,
    "seed": 3,
    "eval_every": 100,
    "device": "cpu",
    "workers": 2,
    "quiet": True,
}


def write_data(path, sizes):
    random = np.random.default_rng(1)
    client = np.repeat(np.arange(len(sizes)), sizes)
    y = np.concatenate([(client + random.choice(3, len(client), p=[0.6, 0.3, 0.1])) % 3, np.arange(30) % 3])
    x = (random.normal(size=(len(y), 2, 4, 4)) + y[:, None, None, None] * np.eye(4)).astype(np.float32)
    np.savez(path, x_train=x[:-30], y_train=y[:-30], x_test=x[-30:], y_test=y[-30:], client=client)
    return path


def _network(*middle):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        layers = nn.Conv2d(2, 3, 3, bias=False), *middle, nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)
        return nn.Sequential(*layers).double()


def normed(input_shape=None, classes=None):
    return _network(nn.BatchNorm2d(3))


def bare(input_shape=None, classes=None):
    return _network()


def assert_same(found, expected, tolerance=1e-9):
    """Keys and types too, so a counter must still be an integer."""
    torch.testing.assert_close(dict(found), dict(expected), rtol=tolerance, atol=tolerance)


class Reference:
    def __init__(self, given, scratch):
        self.experiment = experiment = build_experiment(resolve(given), scratch)
        self.batches = Batches(experiment.plan, experiment.members)
        self.name, data = given["algo"], np.load(given["dataset"])
        by_samples = self.name in FEDERATED and self.name not in ("scaffold", "feddyn")
        implied = {
            "weighting": "samples" if by_samples else "uniform",
            "keep_momentum": self.name not in FEDERATED,
            "clip_grad": None,
            "local_epochs": None,
            "cohort": None,
        }
        self.s = SimpleNamespace(**implied | given)
        self.inputs, self.labels = torch.tensor(data["x_train"]).double(), torch.tensor(data["y_train"])
        self.sizes = np.bincount(data["client"])
        self.n = len(self.sizes)
        self.mass = self.sizes if self.s.weighting == "samples" else np.ones(self.n)
        self.server = self.s.model()
        self.models = [copy.deepcopy(self.server) for _ in range(self.n)]
        self.optimizers = [self.optimizer(model) for model in self.models]
        self.joint = self.optimizer(self.server)
        self.z = self.vector(self.server)
        self.u, self.v, self.c = 0 * self.z, 0 * self.z + given.get("eps", 0) ** 2, 0 * self.z
        self.own = [self.z.clone() if self.name == "cocod" else 0 * self.z for _ in range(self.n)]
        self.trained, self.history, self.losses = set(), [], []
        seen = self.s.local_epochs * self.sizes if self.s.local_epochs else None
        seen = self.s.tau * np.minimum(self.sizes, self.s.batch_size) if seen is None else seen
        self.epochs_a_round = (self.s.cohort or self.n) / self.n * seen.sum() / self.sizes.sum()

    def run(self):
        for number in range(self.s.rounds):
            cohort = self.experiment.plan.cohort(number).tolist()
            self.trained.update(cohort)
            early = self.name == "postlocal" and number * self.epochs_a_round < self.s.switch_epoch
            if self.name == "sync" or early:
                self.all_reduce_round(number, cohort)
            else:
                self.local_round(number, cohort)
            self.history.append(self.global_model())
        return self.history[-1]

    def optimizer(self, model):
        s = self.s
        if s.optimizer == "adamw":
            return torch.optim.AdamW(
                model.parameters(), s.lr, (s.momentum, 0.999), weight_decay=s.weight_decay
            )
        nesterov = s.nesterov and s.momentum > 0
        return torch.optim.SGD(model.parameters(), s.lr, s.momentum, 0, s.weight_decay, nesterov)

    def shared(self, model):
        return [m for m in model if not (self.name == "fedbn" and isinstance(m, nn.BatchNorm2d))]

    def weights(self, model):
        return [weight for layer in self.shared(model) for weight in layer.parameters()]

    def buffers(self, model):
        return [buffer for layer in self.shared(model) for buffer in layer.buffers()]

    def vector(self, model):
        return parameters_to_vector(self.weights(model)).detach().clone()

    def pieces(self, model, vector):
        weights = self.weights(model)
        return [
            (w, p.view_as(w))
            for w, p in zip(weights, vector.split([w.numel() for w in weights]), strict=True)
        ]

    def put(self, model, vector):
        for weight, piece in self.pieces(model, vector):
            weight.data.copy_(piece)

    def mean(self, values):
        """Of a dict from client to value."""
        return (
            sum(self.mass[i] * value.double() for i, value in values.items()) / self.mass[list(values)].sum()
        )

    def rate(self, number, step, steps):
        if self.s.schedule == "constant":
            return self.s.lr
        epoch, factor = map(float, self.s.schedule.split())
        return self.s.lr * (factor if (number + step / steps) * self.epochs_a_round >= epoch else 1)

    def samples(self, number, client):
        draws = self.batches.draws(number, np.array([client]), self.s.batch_size)
        return [step[:size] for step, size in zip(draws.sample[:, 0], draws.sizes[:, 0], strict=True)]

    def backward(self, model, batch):
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(self.inputs[batch]), self.labels[batch])
        loss.backward()
        self.losses.append((loss.item(), len(batch)))

    def clip(self, model):
        if self.s.clip_grad:
            nn.utils.clip_grad_norm_(model.parameters(), self.s.clip_grad)

    def download(self, client):
        for mine, theirs in zip(self.shared(self.models[client]), self.shared(self.server), strict=True):
            mine.load_state_dict(theirs.state_dict())

    def average_buffers(self, cohort):
        for index, buffer in enumerate(self.buffers(self.server)):
            change = self.mean({i: self.buffers(self.models[i])[index] - buffer for i in cohort})
            buffer += change if buffer.is_floating_point() else change.round().long()

    def all_reduce_round(self, number, cohort):
        batches = {i: self.samples(number, i) for i in cohort}
        steps = max(map(len, batches.values()))
        for step in range(steps):
            active = [i for i in cohort if step < len(batches[i])]
            for i in active:
                self.download(i)
                self.backward(self.models[i], batches[i][step])
            for index, weight in enumerate(self.weights(self.server)):
                weight.grad = self.mean({i: self.weights(self.models[i])[index].grad for i in active})
            self.average_buffers(active)
            self.clip(self.server)
            self.joint.param_groups[0]["lr"] = self.rate(number, step, steps)
            self.joint.step()
        self.z = self.vector(self.server)
        for optimizer in self.optimizers:
            optimizer.load_state_dict(copy.deepcopy(self.joint.state_dict()))

    def local_round(self, number, cohort):
        reach = {i: self.train(number, i) for i in cohort}
        x = {i: self.vector(self.models[i]) for i in cohort}
        steps = max(len(self.samples(number, i)) for i in range(self.n))
        lr = sum(self.rate(number, step, steps) for step in range(steps)) / steps
        if self.name in OVERLAPPED:
            self.mix(x, lr)
        else:
            self.aggregate(x, reach, lr)
            self.put(self.server, self.z)
            self.average_buffers(cohort)

    def train(self, number, i):
        """Returns the reach, measured on a number whose gradient is always 1."""
        s, model, batches = self.s, self.models[i], self.samples(number, i)
        if self.name not in OVERLAPPED:
            self.download(i)
        if not s.keep_momentum:
            self.optimizers[i] = self.optimizer(model)
        marker = torch.zeros(1, dtype=torch.float64)
        pusher = torch.optim.SGD([marker], 1, s.momentum, nesterov=s.nesterov and s.momentum > 0)
        for step, batch in enumerate(batches):
            self.backward(model, batch)
            self.clip(model)
            for weight, piece in self.pieces(model, self.correction(i, self.vector(model))):
                weight.grad += piece
            marker.grad = torch.ones_like(marker)
            for optimizer in (self.optimizers[i], pusher):
                optimizer.param_groups[0]["lr"] = self.rate(number, step, len(batches))
                optimizer.step()
        return -marker

    def correction(self, i, x):
        match self.name:
            case "fedprox":
                return self.s.mu * (x - self.z)
            case "scaffold":
                return self.c - self.own[i]
            case "feddyn":
                return self.s.alpha * (x - self.z + self.own[i])
        return 0 * x

    def mix(self, x, lr):
        s, z = self.s, self.z
        if self.name == "overlap":
            x = {i: (1 - s.alpha) * x[i] + s.alpha * z for i in x}
            self.u = s.gmf * self.u + (z - self.mean(x)) / lr
            self.z = z - lr * self.u
        elif self.name == "easgd":
            pulls = {i: getattr(s, "alpha", 0.9 / self.n) * (x[i] - z) for i in x}
            x = {i: x[i] - pulls[i] for i in x}
            self.z = z + sum(pulls.values())
        else:
            x = {i: z + x[i] - self.own[i] for i in x}
            self.own, self.z = x, self.mean(x)
        for i, vector in x.items():
            self.put(self.models[i], vector)

    def aggregate(self, x, reach, lr):
        s, z = self.s, self.z
        d = self.mean({i: x[i] - z for i in x})
        match self.name:
            case "localsgd" | "postlocal":
                self.u = s.gmf * self.u - d / lr
                self.z = z - lr * self.u
            case "diloco":
                self.u = s.outer_momentum * self.u + d
                self.z = z + s.outer_lr * (d + s.outer_momentum * self.u)
            case "fedavg" | "fedprox" | "fedbn":
                self.z = z + s.server_lr * d
            case "fedavgm":
                self.u = s.server_momentum * self.u + d
                self.z = z + s.server_lr * self.u
            case "scaffold":
                for i in x:
                    self.own[i] = self.own[i] + (z - x[i]) / reach[i] - self.c
                # Taken afresh, where fedsim keeps a running value: c is the mean of all c_i at all times.
                self.c, self.z = self.mean(dict(enumerate(self.own))), z + d
            case "fednova":
                self.z = z + self.mean(reach) * self.mean({i: (x[i] - z) / reach[i] for i in x})
            case "feddyn":
                for i in x:
                    self.own[i] = self.own[i] + x[i] - z
                self.z = z + d + self.mean(dict(enumerate(self.own)))
            case _:
                self.u = d if self.name == "fedadagrad" else 0.9 * self.u + 0.1 * d
                self.v = {
                    "fedadam": 0.99 * self.v + 0.01 * d**2,
                    "fedyogi": self.v - 0.01 * d**2 * torch.sign(self.v - d**2),
                    "fedadagrad": self.v + d**2,
                }[self.name]
                self.z = z + s.server_lr * self.u / (self.v.sqrt() + s.eps)

    def global_model(self):
        """The server's, with the clients' mean for whatever they keep."""
        state = copy.deepcopy(self.server.state_dict())
        for key, value in state.items():
            if self.name in OVERLAPPED or (self.name == "fedbn" and key.startswith("1.")):
                mean = self.mean({i: self.models[i].state_dict()[key] for i in self.trained})
                value.copy_(mean if value.is_floating_point() else mean.round())
        return state
