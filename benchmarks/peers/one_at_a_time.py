"""FedAvg, MOON, FedSAM and Ditto as careful PyTorch loops, with a process for each core or GPU.

Each process trains its clients in turn, on data that is already on its device, with channels-last images
and fused optimizers. The loop is timed in fp32 and in bf16, and the faster counts.
"""

import copy
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedsim.process import machine
from fedsim.settings.run import resolve
from peers.job import Job
from peers.work import Client, Data, enter, sgd


class FedAvg:
    """One client's models and its step."""

    def __init__(self, job: Job, server: nn.Sequential) -> None:
        self.job = job
        self.server = server
        self.model = copy.deepcopy(server).train()
        self.weights = list(self.model.parameters())

    def train(self, client: Client) -> None:
        self.model.load_state_dict(self.server.state_dict())
        optimizer = sgd(self.job, self.weights, self.job.lr)
        for inputs, labels in client:
            optimizer.zero_grad()
            self.backward(inputs, labels)
            optimizer.step()

    def backward(self, inputs: Tensor, labels: Tensor) -> None:
        self.loss(self.model, inputs, labels).backward()

    def loss(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        with self.precision():
            return F.cross_entropy(model(inputs), labels)

    def precision(self) -> torch.autocast:
        return torch.autocast(self.job.device, torch.bfloat16, enabled=self.job.bf16)


class Moon(FedAvg):
    def train(self, client: Client) -> None:
        self.body = self.model[:-1]
        self.others = [self.server[:-1], copy.deepcopy(self.body).eval()]
        super().train(client)

    def backward(self, inputs: Tensor, labels: Tensor) -> None:
        with self.precision():
            features = self.body(inputs)
            with torch.no_grad():
                others = [body(inputs) for body in self.others]
            near_global, near_last = (F.cosine_similarity(features, other) for other in others)
            contrast = F.softplus((near_last - near_global) / 0.5).mean()
            loss = F.cross_entropy(self.model[-1](features), labels) + contrast
        loss.backward()


class FedSAM(FedAvg):
    def backward(self, inputs: Tensor, labels: Tensor) -> None:
        uphill = list(torch.autograd.grad(self.loss(self.model, inputs, labels), self.weights))
        with torch.no_grad():
            torch._foreach_mul_(uphill, 0.1 / torch.stack(torch._foreach_norm(uphill)).norm())
            torch._foreach_add_(self.weights, uphill)
        super().backward(inputs, labels)
        with torch.no_grad():
            torch._foreach_sub_(self.weights, uphill)


class Ditto(FedAvg):
    def __init__(self, job: Job, server: nn.Sequential) -> None:
        super().__init__(job, server)
        self.personal = copy.deepcopy(self.model)
        self.own = list(self.personal.parameters())
        self.received = list(server.parameters())

    def backward(self, inputs: Tensor, labels: Tensor) -> None:
        super().backward(inputs, labels)
        grads = torch.autograd.grad(self.loss(self.personal, inputs, labels), self.own)
        with torch.no_grad():
            torch._foreach_lerp_(self.own, self.received, self.job.lr)
            torch._foreach_add_(self.own, grads, alpha=-self.job.lr)


RULES = {"fedavg": FedAvg, "moon": Moon, "fedsam": FedSAM, "ditto": Ditto}


def seconds(name: str, settings: dict[str, Any]) -> float:
    """For the local work of one round with these fedsim settings. Averaging is left out."""
    gpus = torch.cuda.device_count()
    flat = resolve(settings).flat()
    workers = min(gpus or machine.cores(), flat["clients"])
    place = {"device": "cuda" if gpus else "cpu", "gpus": gpus, "cores": machine.cores(), "workers": workers}
    with tempfile.TemporaryDirectory() as folder:
        values = {field.name: flat.get(field.name) for field in fields(Job)} | place | {"folder": folder}
        arguments = [(name, values, flat.get("train_samples"), rank) for rank in range(workers)]
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            times = torch.tensor(list(pool.map(_seconds_of_worker, *zip(*arguments, strict=True))))
    return float(times.amax(0).min())


def _seconds_of_worker(name: str, values: dict[str, Any], samples: int | None, rank: int) -> list[float]:
    """A round of this worker's clients in each precision, after its first client has warmed up."""
    times = []
    for bf16 in (False, True):
        job = Job(**values | {"bf16": bf16})
        device = enter(job, rank)
        data = Data(job)
        data.shares = [share[: samples and samples // job.clients] for share in data.shares]
        server = data.model(device).eval()
        assert isinstance(server, nn.Sequential)
        clients = [data.client(index, device) for index in range(rank, job.clients, job.workers)]
        rules = [RULES[name](job, server) for _ in clients]
        rules[0].train(clients[0])
        start = _now(device)
        for rule, client in zip(rules, clients, strict=True):
            rule.train(client)
        times.append(_now(device) - start)
    return times


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
