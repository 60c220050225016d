"""Gossip, hierarchy and streaming as plain float64 loops, with a module and an optimizer for each client."""

import copy
import itertools

import numpy as np
import torch
from reference import BASE, Reference, normed, write_data

import fedsim

DECENTRALISED = ("dpsgd", "sgp", "tracking", "hierarchical", "streaming")
SIZES = (6, 19, 26, 45, 12, 30)
# Client 0 sends to three and hears one, so the rows of its matrix do not add up to 1.
ONE_WAY = [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (5, 0), (0, 2), (0, 4), (3, 1)]
TWO_WAY = [(0, 1), (0, 2), (0, 3), (3, 4), (4, 5), (1, 2)]


def write_graph(path, edges, arrow=" "):
    path.write_text("".join(f"{one}{arrow}{other}\n" for one, other in edges))
    return str(path)


def shifts(n, offsets):
    """Each client hears itself and those that are so many places before it, all alike."""
    return sum(np.roll(np.eye(n), offset, axis=0) for offset in [0, *offsets]) / (1 + len(offsets))


def metropolis(n, edges):
    degree = np.bincount(np.ravel(edges))
    matrix = np.zeros((n, n))
    for i, j in edges:
        matrix[i, j] = matrix[j, i] = 1 / (1 + max(degree[i], degree[j]))
    return matrix + np.diag(1 - matrix.sum(1))


def pushed(n, edges):
    matrix = np.eye(n)
    for sender, receiver in edges:
        matrix[receiver, sender] = 1
    return matrix / matrix.sum(0)


class Loops(Reference):
    """`Reference` lends its modules, batches and rates. A step adds FedProx's term if `mu` is given."""

    def __init__(self, given, scratch):
        super().__init__(given, scratch)
        self.s.keep_momentum = self.experiment.settings.optimizer.keep_momentum

    def step(self, number, step, i, anchor):
        model, batches = self.models[i], self.samples(number, i)
        if step == 0 and not self.s.keep_momentum:
            self.optimizers[i] = self.optimizer(model)
        self.backward(model, batches[step])
        for weight, piece in self.pieces(model, getattr(self.s, "mu", 0) * (self.vector(model) - anchor)):
            weight.grad += piece
        self.optimizers[i].param_groups[0]["lr"] = self.rate(number, step, len(batches))
        self.optimizers[i].step()

    def change(self, number, i, start):
        """What a round's steps add to these weights."""
        self.put(self.models[i], start)
        for step in range(len(self.samples(number, i))):
            self.step(number, step, i, start)
        return self.vector(self.models[i]) - start

    def changes(self, number, starts):
        return torch.stack([self.change(number, i, start) for i, start in enumerate(starts)])

    def mean_state(self, states, weights):
        mean = {}
        for key, first in states[0].items():
            total = sum(weight * state[key].double() for state, weight in zip(states, weights, strict=True))
            value = total / sum(weights)
            mean[key] = value if first.is_floating_point() else value.round().long()
        return mean

    def mean_of_clients(self, x, weights=None):
        for model, row in zip(self.models, x, strict=True):
            self.put(model, row)
        return self.mean_state([model.state_dict() for model in self.models], weights or [1] * self.n)

    def gossip(self, rule, matrices):
        x = self.z.repeat(self.n, 1)
        y = x.clone()
        w = torch.ones(self.n, 1, dtype=torch.float64)
        c = torch.zeros_like(x)
        for number in range(self.s.rounds):
            mix = torch.tensor(matrices[number % len(matrices)])
            u = self.changes(number, x)
            if rule == "dpsgd":
                x = mix @ (x + u)
            elif rule == "sgp":
                y = mix @ (y + u)
                w = mix @ w
                x = y / w
            else:
                x = mix @ (x + u + c)
                c = mix @ (c + u) - u
        return self.mean_of_clients(x)

    def hierarchy(self, groups, group_rounds, server_momentum=0.0):
        """`groups` lists each one's clients. Each has FedAvgM's server, whose momentum stays its own."""
        servers = [copy.deepcopy(self.server) for _ in groups]
        momenta = [0 * self.z for _ in groups]
        trained = np.zeros(len(groups))
        for number in range(self.s.rounds):
            cohort = self.experiment.plan.cohort(number).tolist()
            for g, server in enumerate(servers):
                members = [i for i in groups[g] if i in cohort]
                if not members:
                    continue
                start = self.vector(server)
                for i in members:
                    self.models[i].load_state_dict(server.state_dict())
                    self.change(number, i, start)
                states = [self.models[i].state_dict() for i in members]
                server.load_state_dict(self.mean_state(states, self.sizes[members]))
                momenta[g] = server_momentum * momenta[g] + self.vector(server) - start
                self.put(server, start + momenta[g])
                trained[g] += self.sizes[members].sum()
            merged = self.mean_state([server.state_dict() for server in servers], trained)
            if (number + 1) % group_rounds == 0:
                trained[:] = 0
                for server in servers:
                    server.load_state_dict(merged)
        return merged

    def streaming(self, fragments, delay, mix, outer_step):
        """`fragments` maps each one's turn to its columns. `outer_step(turn, mean change)` moves z there."""
        z = self.z.clone()
        travelling = []
        for now in range(1, self.s.rounds * self.s.tau + 1):
            number, step = divmod(now - 1, self.s.tau)
            for i in range(self.n):
                self.step(number, step, i, z)
            x = torch.stack([self.vector(model) for model in self.models])
            if step + 1 in fragments:
                columns = fragments[step + 1]
                travelling.append((now + delay, step + 1, (x - z)[:, columns].mean(0)))
            if travelling and travelling[0][0] == now:
                _, turn, mean = travelling.pop(0)
                columns = fragments[turn]
                z[columns] += outer_step(turn, mean)
                x[:, columns] = mix * x[:, columns] + (1 - mix) * z[columns]
            for model, row in zip(self.models, x, strict=True):
                self.put(model, row)
        return self.mean_of_clients(x)


class Lab:
    """Runs on six unequal clients, by real workers or by the loops."""

    def __init__(self, folder):
        self.folder = folder
        self._data = write_data(folder / "data.npz", SIZES)
        self._count = itertools.count()

    def given(self, algo, **flags):
        length = {} if "local_epochs" in flags else {"tau": 3}
        usual = {"algo": algo, "dataset": self._data, "model": normed, "engine": "plain", "workers": 1}
        return BASE | usual | length | flags

    def run(self, algo, **flags):
        return fedsim.run(**self.given(algo, **flags), out=self.folder / str(next(self._count)))

    def model(self, algo, **flags):
        return model_of(self.run(algo, **flags))

    def loops(self, algo, **flags):
        given = self.given(algo, **flags)
        return Loops(given, self.folder)


def model_of(run):
    return torch.load(run.path / "model.pt")


def kept(run, key):
    """[client, ...] what the clients have at the end of the run."""
    rows = torch.load(run.path / "checkpoint.pt")["clients"][key]
    return torch.stack([row for _, row in sorted(rows.items())])
