"""For each task: small data, a small model, and its mean loss as people write it in ordinary PyTorch."""

from collections import namedtuple
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import fedsim
from fedsim.tasks import Classification

HERE = Path(__file__)
TOKENS = 7
Coded = namedtuple("Coded", "decoded code")


def dense(shape, outputs):
    return nn.Sequential(nn.Linear(shape[0], 5), nn.Tanh(), nn.Linear(5, outputs))


def next_token(shape, outputs):
    return nn.Sequential(nn.Embedding(outputs, 5), nn.Tanh(), nn.Linear(5, outputs))


def pixels(shape, outputs):
    return nn.Sequential(nn.Conv2d(shape[0], 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, outputs, 1))


class Autoencoder(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.encoder = nn.Linear(shape[0], 2)
        self.decoder = nn.Linear(2, shape[0])

    def forward(self, x):
        code = self.encoder(x)
        return Coded(self.decoder(code), {"values": code})


class Sparse(fedsim.Task):
    """Reconstruction, with a penalty on the code."""

    goal = "worst"
    better = {"worst": "lower"}  # noqa: RUF012
    sparsity: float = fedsim.bounded(0.1, at_least=0)
    """The weight of the penalty."""

    def loss(self, output, batch):
        error = F.mse_loss(output.decoded, batch["x"], reduction="none").mean(1)
        return error + self.sparsity * output.code["values"].abs().sum(1)

    def measure(self, output, batch):
        large = batch["x"] > 1
        return {
            "large_error": fedsim.Ratio(((output.decoded - batch["x"]).abs() * large).sum(1), large.sum(1))
        }

    def record(self, output, batch):
        return {"errors": output.decoded - batch["x"]}

    def summarise(self, samples):
        return {"worst": np.abs(samples["errors"]).max()}


class Centred(Classification):
    """Its samples affect each other, so clients may neither share a call nor have filler."""

    def loss(self, output, batch):
        return super().loss(output - output.mean(0), batch)


def sparse_loss(output, x, y):
    return F.mse_loss(output.decoded, x) + 0.1 * output.code["values"].abs().sum(1).mean()


Case = namedtuple("Case", "task model loss")
CASES = {
    "classification": Case("classification", dense, lambda z, x, y: F.cross_entropy(z, y)),
    "multilabel": Case("multilabel", dense, lambda z, x, y: F.binary_cross_entropy_with_logits(z, y)),
    "regression": Case("regression", dense, lambda z, x, y: F.mse_loss(z, y)),
    "language": Case("language", next_token, lambda z, x, y: F.cross_entropy(z.mT, y)),
    "segmentation": Case("segmentation", pixels, lambda z, x, y: F.cross_entropy(z, y)),
    "sparse": Case(f"{HERE}:Sparse", Autoencoder, sparse_loss),
    "centred": Case(f"{HERE}:Centred", dense, lambda z, x, y: F.cross_entropy(z - z.mean(0), y)),
}


def samples(name, count, random):
    if name == "language":
        x = random.integers(TOKENS, size=(count, 6))
        y = (x + 1) % TOKENS
        y[:, 1:][random.random((count, 5)) < 0.4] = -100
        return x, y
    if name == "segmentation":
        x = random.integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
        return x, np.where(x[..., 0] < 40, -100, x.argmax(3))
    x = random.normal(size=(count, 6)).astype(np.float32)
    noisy = x[:, :3] + random.normal(size=(count, 3))
    if name == "multilabel":
        return x, (noisy > 0.5).astype(np.float32)
    if name == "regression":
        return x, noisy[:, :2] * [1e5, 10] + [3e5, 0]
    return x, noisy.argmax(1)


def write_case(folder, name, sizes=(9, 6, 5, 4), tested=40):
    """The settings of a run on this case, with clients of these sizes."""
    random = np.random.default_rng(0)
    x, y = samples(name, sum(sizes), random)
    x_test, y_test = samples(name, tested, random)
    owners = {
        "client": np.repeat(np.arange(len(sizes)), sizes),
        "client_test": np.arange(tested) % len(sizes),
    }
    path = Path(folder, f"{name}.npz")
    np.savez(path, x_train=x, y_train=y, x_test=x_test, y_test=y_test, **owners)
    case = CASES[name]
    model = f"{HERE}:{case.model.__name__}"
    return {"dataset": str(path), "partition": "natural", "task": case.task, "model": model}


def trained_in_pytorch(rig, net, client, loss):
    """The first model after a client's first round of plain SGD, in an ordinary loop on `net`."""
    net.load_state_dict(rig.state_dict())
    optimizer = torch.optim.SGD(net.parameters(), lr=rig.experiment.settings.rate.lr)
    draws = rig.batches.draws(0, np.array([client]), int(rig.experiment.plan.batch[client]))
    for step, size in enumerate(draws.sizes[:, 0]):
        batch = rig.feed[draws.sample[step, 0, :size]]
        optimizer.zero_grad()
        loss(net(batch["x"]), batch["x"], batch["y"]).backward()
        optimizer.step()
    return dict(net.state_dict())
