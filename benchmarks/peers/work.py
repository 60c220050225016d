"""The data, model, optimizer and loss of every peer, each in the fastest ordinary form we know."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.data.dataset import PAD
from fedsim.data.load import prepare
from fedsim.data.settings import DataSettings
from fedsim.models import catalog
from fedsim.util.seeding import stream
from peers.job import Job, Log
from peers.text import TextData

Batch = tuple[Tensor, Tensor]


class Data:
    """The training set as uint8 in memory, split evenly at random."""

    def __init__(self, job: Job) -> None:
        data = prepare(DataSettings(dataset=job.dataset, normalize=job.normalize), Path(job.folder))
        self.job = job
        self.inputs, self.labels = np.asarray(data.train.inputs()), np.asarray(data.train.labels)
        # As large as an image, because a CPU broadcasts slowly over three channels.
        ones = torch.ones(*self.inputs.shape[2:], 1)
        self.scale = ones / (255 * torch.tensor(data.std))
        self.shift = -255 * torch.tensor(data.mean) * self.scale
        self.shares = np.array_split(stream(job.seed, "split").permutation(len(self.labels)), job.clients)
        self.clients: dict[int, Client] = {}

    def client(self, index: int, device: torch.device) -> "Client":
        if index not in self.clients:
            self.clients[index] = Client(self, self.shares[index], device)
        return self.clients[index]

    def model(self, device: torch.device) -> nn.Module:
        classes = int(self.labels.max()) + 1
        model = catalog.build(self.job.model, self.inputs.shape[1:], classes, self.job.seed)
        return model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]


AnyData = Data | TextData


class Client(torch.utils.data.IterableDataset):
    """One client's images, kept on the device. Iterating gives the batches of one round."""

    def __init__(self, data: Data, share: np.ndarray, device: torch.device) -> None:
        self.job = job = data.job
        images = torch.from_numpy(data.inputs[share]).to(device)
        self.side = images.shape[-1]
        if job.augment:
            images = nn.functional.pad(images, (PAD,) * 4, mode="reflect")
        self.images = images.permute(0, 2, 3, 1).contiguous()
        self.labels = torch.from_numpy(data.labels[share]).to(device, torch.int64)
        self.scale, self.shift = data.scale.to(device), data.shift.to(device)
        self.endless = self._full_batches()

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Batch]:
        if self.job.tau:
            yield from islice(self.endless, self.job.tau)
        for _ in range(self.job.local_epochs or 0):
            yield from self._one_pass()

    def _full_batches(self) -> Iterator[Batch]:
        while True:
            yield from islice(self._one_pass(), max(1, len(self) // self.job.batch_size))

    def _one_pass(self) -> Iterator[Batch]:
        size = self.job.batch_size
        # Several batches are prepared at once: what the cache holds on a CPU, and more on a GPU to
        # save launches; never more than a round uses, so that each round pays for its own.
        ahead = min(self.job.tau or 128, 128 if self.images.is_cuda else 8)
        for rows in torch.randperm(len(self), device=self.images.device).split(size * ahead):
            images = self._augmented(rows) if self.job.augment else self.images[rows]
            inputs = images.float().mul_(self.scale)
            if self.job.normalize:
                inputs.add_(self.shift)
            batches = inputs.permute(0, 3, 1, 2).split(size)
            yield from zip(batches, self.labels[rows].split(size), strict=True)

    def _augmented(self, rows: Tensor) -> Tensor:
        """Each image gets its own crop and flip, all in one gather of pixels."""
        top, left = torch.randint(2 * PAD + 1, (2, len(rows)), device=rows.device)
        flipped = torch.rand(len(rows), 1, device=rows.device) < 0.5
        line, padded = torch.arange(self.side, device=rows.device), self.side + 2 * PAD
        down = (rows * padded + top)[:, None] + line
        across = left[:, None] + torch.where(flipped, line.flip(0), line)
        pixels = down[:, :, None] * padded + across[:, None]
        return self.images.flatten(0, 2).index_select(0, pixels.flatten()).unflatten(0, pixels.shape)


class Objective(nn.Module):
    """A model with its loss, which is summed on the device so that no step waits for it."""

    def __init__(self, job: Job, model: nn.Module) -> None:
        super().__init__()
        self.job, self.model = job, model
        self.losses: list[Tensor] = []
        self.sizes: list[int] = []

    def loss(self, inputs: Tensor, labels: Tensor, *mask: Tensor) -> Tensor:
        with torch.autocast(self.job.device, torch.bfloat16, enabled=self.job.bf16):
            loss = nn.functional.cross_entropy(self.model(inputs, *mask).flatten(0, -2), labels.flatten())
        self.losses.append(loss.detach())
        self.sizes.append(len(labels))
        return loss

    def take(self) -> Tensor:
        """The samples and their summed loss since the last call."""
        losses = torch.stack(self.losses).double()
        sizes = losses.new_tensor(self.sizes)
        self.losses, self.sizes = [], []
        return torch.stack([sizes.sum(), losses @ sizes])

    def report(self, log: Log | None) -> None:
        """End a round on every worker. The one that has the `log` records all workers' totals."""
        totals = self.take()
        torch.distributed.all_reduce(totals)
        samples, loss = totals.tolist()
        if log:
            log.add(round(samples), loss / samples)


def sgd(job: Job, parameters: Iterable[Tensor], lr: float) -> torch.optim.SGD:
    return torch.optim.SGD(
        parameters, lr, job.momentum, weight_decay=job.weight_decay, nesterov=job.nesterov, fused=True
    )


def local_optimizer(job: Job, parameters: Iterable[Tensor], lr: float) -> torch.optim.Optimizer:
    trained = [weight for weight in parameters if weight.requires_grad]
    if job.optimizer == "sgd":
        return sgd(job, trained, lr)
    groups: list[dict[str, Any]] = [{"params": trained}]
    if not job.decay_vectors:
        vectors = [weight for weight in trained if weight.ndim < 2]
        matrices = [weight for weight in trained if weight.ndim >= 2]
        groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(
        groups, lr, (job.momentum, job.adam_beta2), weight_decay=job.weight_decay, fused=True
    )


def cohort(job: Job, round_: int) -> list[int]:
    if job.cohort == job.clients:
        return list(range(job.clients))
    return stream(job.seed, "cohort", round_).choice(job.clients, job.cohort, replace=False).tolist()


def enter(job: Job, gpu: int) -> torch.device:
    """Give this process its share of the machine."""
    torch.set_num_threads(job.threads)
    if job.device == "cpu":
        return torch.device("cpu")
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)
