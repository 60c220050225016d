"""Each client's training data as a whole: its size and classes, and a model's loss and gradient on it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fedsim.engine.facts import ModelFacts
from fedsim.engine.feed import Feed
from fedsim.engine.passes import Passes
from fedsim.errors import require
from fedsim.experiment.batches import VARIANTS
from fedsim.experiment.experiment import Experiment
from fedsim.tasks.batch import Batch, for_clients
from fedsim.tasks.task import Ratio
from fedsim.util.seeding import derive, reseeded, stream
from fedsim.util.tensors import Rows

_ACTIVATIONS = 2**25
"""The bytes that one piece of a client's data may leave for the backward pass."""


class ClientData:
    """Answers for any clients, wherever they are hosted. No answer depends on which others are asked for."""

    def __init__(self, experiment: Experiment, feed: Feed, passes: Passes, facts: ModelFacts) -> None:
        self._plan = experiment.plan
        self._members = experiment.members
        self._starts = np.cumsum(self._plan.sizes) - self._plan.sizes
        self.classes: int = experiment.dataset.classes
        self.feed = feed
        self._passes = passes
        self._facts = facts
        self._class_counts = lru_cache(maxsize=2**12)(self._count_classes)

    def fact(self, name: str, clients: np.ndarray) -> np.ndarray:
        """The attribute of `Clients` that has this name."""
        plan = self._plan
        if name == "ids":
            return clients
        if name == "class_counts":
            return np.stack([self._class_counts(client) for client in clients.tolist()])
        if name == "extra_steps":
            return plan.extra_steps[clients, None]
        sizes = plan.sizes[clients]
        columns = {
            "samples": sizes,
            "steps": plan.steps[clients],
            "steps_per_epoch": -(-sizes // plan.batch[clients]),
        }
        return columns[name][:, None]

    def second_draws(self, clients: np.ndarray, steps: int, width: int, *when: int) -> np.ndarray:
        """[step, client, 2, width] samples and their variants, independent of the first batches."""
        draws = np.empty((steps, len(clients), 2, width), np.int64)
        for column, client in enumerate(clients.tolist()):
            random = stream(self._plan.settings.seed, "second batches", client, *when)
            draws[:, column, 0] = np.resize(random.permutation(self._samples(client)), (steps, width))
            draws[:, column, 1] = random.integers(VARIANTS, size=(steps, width))
        return draws

    @torch.no_grad()
    def losses(self, clients: np.ndarray, model: Rows) -> Tensor:
        """[n, 1] each client's mean loss in evaluation mode. `model` has a row for each, or one for all."""
        means = []
        for row, client in enumerate(clients.tolist()):
            totals = []
            items = []
            with self._same_draws(client):
                for batch, count in self._pieces(client):
                    output = self._passes.frozen(_row(model, row), batch).output
                    loss = self._as_ratio(output, batch)
                    totals.append(loss.total[0, :count].sum())
                    items.append(loss.items[0, :count].sum())
            means.append(torch.stack(totals).sum() / torch.stack(items).sum().clamp(min=1))
        return torch.stack(means)[:, None]

    @torch.no_grad()
    def gradients(self, clients: np.ndarray, model: Rows) -> Tensor:
        """[n, all weights] the mean gradient over one pass in training mode, without any step."""
        self._passes.engine.layout.set_training(True)
        total = model["weights"].new_zeros(len(clients), model["weights"].shape[1])
        for row, client in enumerate(clients.tolist()):
            with self._same_draws(client):
                for batch, count in self._pieces(client):
                    grad, _ = self._passes.gradient(_row(model, row), batch)
                    total[row].add_(grad[0], alpha=count / self._plan.sizes[client])
        return total

    def _as_ratio(self, output: object, batch: Batch) -> Ratio:
        loss = for_clients(self._passes.engine.layout.forward.task.loss, output, batch)
        return loss if isinstance(loss, Ratio) else Ratio(loss, torch.ones_like(loss))

    def _same_draws(self, client: int) -> AbstractContextManager[None]:
        """Dropout here must not change what the local steps draw."""
        return reseeded(derive(self._plan.settings.seed, "whole data", client))

    def _pieces(self, client: int) -> Iterator[tuple[Batch, int]]:
        """All of a client's samples without augmentation, and how many of each piece are real."""
        facts = self._facts
        size = int(self._plan.batch[client])
        if facts.ignores_filler:
            size = max(size, _ACTIVATIONS // max(1, facts.sample_bytes))
        # Where samples affect each other, batches must be mixed as those of the steps are.
        samples = stream(self._plan.settings.seed, "whole data", client).permutation(self._samples(client))
        for piece in np.array_split(samples, -(-len(samples) // size)):
            yield self.feed.plain(np.resize(piece, max(len(piece), facts.smallest_batch))), len(piece)

    def _samples(self, client: int) -> np.ndarray:
        return self._members[self._starts[client] :][: self._plan.sizes[client]]

    def _count_classes(self, client: int) -> np.ndarray:
        targets = self.feed.targets(self._samples(client))
        require_classes(targets.ndim, targets.dtype.kind == "f")
        return np.bincount(targets, minlength=self.classes)


def require_classes(dimensions: int, is_floating_point: bool) -> None:
    """Takes what the targets of some samples are like."""
    require(
        dimensions == 1 and not is_floating_point,
        "clients.class_counts is only for data in which each sample has one class",
    )


def _row(model: Rows, row: int) -> Rows:
    return {kind: rows[row : row + 1] if len(rows) > 1 else rows for kind, rows in model.items()}
