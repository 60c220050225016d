"""The local objectives again, a sample or a client at a time, with ordinary modules and optimizers."""

import copy
import math

import numpy as np
import torch
from reference import BASE, Reference
from torch.nn import functional as F

OBJECTIVES = {
    "moon": {"mu": 3.0, "temperature": 0.4},
    "fedsam": {"rho": 0.2},
    "fedlc": {"strength": 0.7},
    "fedrs": {"alpha": 0.3},
    "fedntd": {"beta": 2.0, "temperature": 1.5},
    "feddecorr": {"beta": 0.3},
    "fedproto": {"lam": 2.0},
}
COMMON = BASE | {"weighting": "samples", "keep_momentum": False, "rounds": 3}
# One client is smaller than a batch, one ends each pass on a lone sample, and two lack a class.
SKEWED = ((4, 2, 0), (0, 6, 11), (12, 9, 5), (3, 20, 7))


def write_classes(path, counts=SKEWED):
    """Each client has so many samples of each class."""
    counts = np.array(counts)
    classes = counts.shape[1]
    client = np.repeat(np.arange(len(counts)), counts.sum(1))
    y = np.concatenate([*(np.repeat(np.arange(classes), own) for own in counts), np.arange(30) % classes])
    noise = np.random.default_rng(1).normal(size=(len(y), 2, 4, 4))
    x = (noise + y[:, None, None, None] * np.eye(4)).astype(np.float32)
    np.savez(path, x_train=x[:-30], y_train=y[:-30], x_test=x[-30:], y_test=y[-30:], client=client)
    return path


def features_and_logits(model, inputs):
    features = model[:-1](inputs)
    return features, model[-1](features)


class ObjectiveReference(Reference):
    def __init__(self, given, scratch):
        super().__init__(given, scratch)
        self.rule = given["algo"]
        # The parent then averages as FedAvg does.
        self.name = "fedavg"
        self.s.server_lr = 1.0
        self.owners = np.load(given["dataset"])["client"]
        self.last = {}
        self.prototypes = {}
        self.seen = {}

    def train(self, number, client):
        model = self.models[client]
        if self.rule != "fedproto":
            self.download(client)
        optimizer = self.optimizer(model)
        batches = self.samples(number, client)
        self.seen[client] = []
        for step, batch in enumerate(batches):
            self.in_last_epoch = len(batches) - step <= math.ceil(self.sizes[client] / self.s.batch_size)
            self.descend(model, client, batch)
            if self.rule == "fedsam":
                self.look_uphill(model, client, batch)
            optimizer.param_groups[0]["lr"] = self.rate(number, step, len(batches))
            optimizer.step()
        self.last[client] = copy.deepcopy(model).eval()

    def descend(self, model, client, batch):
        model.zero_grad()
        self.objective(model, client, self.inputs[batch], self.labels[batch]).backward()
        self.clip(model)

    def objective(self, model, client, x, y):
        s = self.s
        r, logits = features_and_logits(model, x)
        with torch.no_grad():
            r_global, global_logits = features_and_logits(copy.deepcopy(self.server).eval(), x)
        counts = torch.bincount(self.labels[self.owners == client], minlength=logits.shape[1]).tolist()
        loss = F.cross_entropy(logits, y)
        if self.rule == "moon" and client in self.last:
            r_last = features_and_logits(self.last[client], x)[0].detach()
            pair = torch.stack([F.cosine_similarity(r, r_global), F.cosine_similarity(r, r_last)], 1)
            return loss + s.mu * F.cross_entropy(pair / s.temperature, torch.zeros_like(y))
        if self.rule == "fedlc":
            offsets = logits.new_tensor([s.strength * (count or 1e-8) ** -0.25 for count in counts])
            return F.cross_entropy(logits - offsets, y)
        if self.rule == "fedrs":
            return F.cross_entropy(
                logits * logits.new_tensor([1 if count else s.alpha for count in counts]), y
            )
        if self.rule == "fedntd":
            others = ~F.one_hot(y, logits.shape[1]).bool()
            own, theirs = (each[others].view(len(y), -1) / s.temperature for each in (logits, global_logits))
            divergence = F.kl_div(own.log_softmax(1), theirs.softmax(1), reduction="batchmean")
            return loss + s.beta * s.temperature**2 * divergence
        if self.rule == "feddecorr" and len(y) > 1:
            z = (r - r.mean(0)) / (r.var(0) + 1e-8).sqrt()
            off_diagonal = (z.T @ z)[~torch.eye(r.shape[1], dtype=torch.bool)]
            return loss + s.beta * off_diagonal.square().mean() / len(y)
        if self.rule == "fedproto":
            pairs = list(zip(y.tolist(), r.detach(), strict=True))
            self.seen[client] += pairs if self.in_last_epoch else []
            targets = torch.stack([self.prototypes.get(label, own) for label, own in pairs])
            return loss + s.lam * F.mse_loss(r, targets)
        return loss

    def look_uphill(self, model, client, batch):
        s = self.s
        adaptive = getattr(s, "adaptive", False)
        scales = [
            weight.detach().abs() + s.eta if adaptive and name.endswith("weight") else 1
            for name, weight in model.named_parameters()
        ]
        grads = [weight.grad for weight in model.parameters()]
        length = sum((t * g).square().sum() for t, g in zip(scales, grads, strict=True)).sqrt()
        moved = copy.deepcopy(model)
        for weight, t, g in zip(moved.parameters(), scales, grads, strict=True):
            weight.data += s.rho * t * t * g / length
        self.descend(moved, client, batch)
        for weight, other in zip(model.parameters(), moved.parameters(), strict=True):
            weight.grad = other.grad

    def local_round(self, number, cohort):
        if self.rule != "fedproto":
            return super().local_round(number, cohort)
        for client in cohort:
            self.train(number, client)
        for label in range(int(self.labels.max()) + 1):
            of_each = [[r for y, r in self.seen[client] if y == label] for client in cohort]
            means = [sum(own) / len(own) for own in of_each if own]
            if means:
                self.prototypes[label] = sum(means) / len(means)
