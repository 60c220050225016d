"""Each client's training data as a whole: its size and classes, and a model's loss and gradient on it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsim.engine.engines import Tuned
from fedsim.engine.facts import ModelFacts
from fedsim.engine.feed import Feed
from fedsim.engine.passes import Passes
from fedsim.errors import require
from fedsim.experiment.batches import VARIANTS
from fedsim.experiment.experiment import Experiment
from fedsim.tasks.batch import Batch, for_clients
from fedsim.tasks.task import Ratio
from fedsim.util.seeding import derive, reseeded, stream
from fedsim.util.tensors import Rows, upload

_ACTIVATIONS = 2**25
"""The bytes that one pass may leave for the backward pass."""
_MOST_AT_ONCE = 64
"""So many pieces leave little of a pass's fixed cost to save."""


class _Piece(NamedTuple):
    """Some of one client's samples, which go through the model as one batch."""

    row: int
    """The client's place among those that are asked for."""
    client: int
    number: int
    samples: np.ndarray


class ClientData:
    """Answers for any clients, wherever they are hosted.

    The tuned engine takes several pieces of data at once, as it does the clients of a wave. As there, the
    company changes the rounding and dropout's draws, so under --deterministic each piece goes alone.
    """

    def __init__(self, experiment: Experiment, feed: Feed, passes: Passes, facts: ModelFacts) -> None:
        self._plan = experiment.plan
        self._members = experiment.members
        self._starts = np.cumsum(self._plan.sizes) - self._plan.sizes
        self.classes: int = experiment.dataset.classes
        self.feed = feed
        self._passes = passes
        self._facts = facts
        settings = experiment.settings.engine
        is_stacked = isinstance(passes.engine, Tuned) and not settings.deterministic
        self._most_at_once = (settings.wave or _MOST_AT_ONCE) if is_stacked else 1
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
        sums: list[list[Tensor]] = [[] for _ in clients]
        copied = 0 if _is_shared(model["weights"]) else model["weights"][0].nbytes
        for pieces in self._groups(clients, copied):
            batch = self._batch(pieces)
            with self._same_draws(pieces):
                output = self._passes.frozen(_rows_for(pieces, model), batch).output
                loss = self._as_ratio(output, batch)
            both = torch.stack([loss.total, loss.items.to(loss.total.dtype)], 1)
            if batch.real is not None:
                both = both.where(batch.real[:, None], 0)
            for piece, own in zip(pieces, both.sum(2), strict=True):
                sums[piece.row].append(own)
        totals, items = torch.stack([torch.stack(own).sum(0) for own in sums]).split(1, dim=1)
        return totals / items.clamp(min=1)

    @torch.no_grad()
    def gradients(self, clients: np.ndarray, model: Rows) -> Tensor:
        """[n, all weights] the mean gradient over one pass in training mode, without any step."""
        self._passes.engine.layout.set_training(True)
        total = model["weights"].new_zeros(len(clients), model["weights"].shape[1])
        for pieces in self._groups(clients, 2 * total[0].nbytes):
            batch = self._batch(pieces)
            if not self._facts.ignores_filler:
                # The only filler is then a lone sample's twin, which BatchNorm needs.
                batch = Batch(batch.fields)
            with self._same_draws(pieces):
                grads, _ = self._passes.gradient(_rows_for(pieces, model), batch)
            for piece, grad in zip(pieces, grads, strict=True):
                total[piece.row].add_(grad, alpha=len(piece.samples) / self._plan.sizes[piece.client])
        return total

    def _as_ratio(self, output: object, batch: Batch) -> Ratio:
        loss = for_clients(self._passes.engine.layout.forward.task.loss, output, batch)
        return loss if isinstance(loss, Ratio) else Ratio(loss, torch.ones_like(loss))

    def _same_draws(self, pieces: list[_Piece]) -> AbstractContextManager[None]:
        """Dropout here must not change what the local steps draw."""
        return reseeded(derive(self._plan.settings.seed, "whole data", pieces[0].client, pieces[0].number))

    def _groups(self, clients: np.ndarray, copied: int) -> Iterator[list[_Piece]]:
        """The pieces that share a pass, longest first. Each takes `copied` bytes beside its activations."""
        facts = self._facts
        pieces = [piece for row, client in enumerate(clients.tolist()) for piece in self._pieces(row, client)]
        group: list[_Piece] = []
        for piece in sorted(pieces, key=lambda piece: -len(piece.samples)):
            if group:
                width = len(group[0].samples)
                shortest = width / 2 if facts.ignores_filler else width
                room = min(self._most_at_once, _ACTIVATIONS // (1 + width * facts.sample_bytes + copied))
                if len(piece.samples) < shortest or len(group) >= room:
                    yield group
                    group = []
            group.append(piece)
        yield group

    def _pieces(self, row: int, client: int) -> list[_Piece]:
        facts = self._facts
        size = int(self._plan.batch[client])
        if facts.ignores_filler:
            size = max(size, _ACTIVATIONS // max(1, facts.sample_bytes))
        # Where samples affect each other, batches must be mixed as those of the steps are.
        samples = stream(self._plan.settings.seed, "whole data", client).permutation(self._samples(client))
        parts = np.array_split(samples, -(-len(samples) // size))
        return [_Piece(row, client, number, part) for number, part in enumerate(parts)]

    def _batch(self, pieces: list[_Piece]) -> Batch:
        """A row for each piece, without augmentation. Short ones repeat their samples as filler."""
        counts = np.array([len(piece.samples) for piece in pieces])
        width = max(int(counts.max()), self._facts.smallest_batch)
        samples = np.concatenate([np.resize(piece.samples, width) for piece in pieces])
        fields = {name: values.unflatten(0, (-1, width)) for name, values in self.feed[samples].items()}
        real = np.arange(width) < counts[:, None]
        return Batch(fields, None if real.all() else upload(real, self._passes.engine.layout.device))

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


def _is_shared(rows: Tensor) -> bool:
    return len(rows) == 1 or rows.stride(0) == 0


def _rows_for(pieces: list[_Piece], model: Rows) -> Rows:
    """A row for each piece. Those that are one expanded row let the tuned engine share its products."""
    owners = np.array([piece.row for piece in pieces])
    found = {}
    for kind, rows in model.items():
        if _is_shared(rows):
            found[kind] = rows[:1].expand(len(pieces), -1)
        elif (owners == owners[0]).all():
            found[kind] = rows[owners[0]].expand(len(pieces), -1)
        else:
            found[kind] = rows.index_select(0, upload(owners, rows.device))
    return found
