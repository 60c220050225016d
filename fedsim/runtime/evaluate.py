"""Evaluation, shared between the workers. It works on copies, and changes no training state."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.data.dataset import Split
from fedsim.runtime.history import PERSONAL_NAMES
from fedsim.runtime.job import Job
from fedsim.runtime.kit import Kit
from fedsim.runtime.memory import MB, gpu_room
from fedsim.runtime.per_client import PerClient
from fedsim.runtime.pulse import Pulse
from fedsim.seeding import seed_everything, stream
from fedsim.stages.exchange import Reducer
from fedsim.training.engines import Engine
from fedsim.training.inputs import Inputs, upload
from fedsim.training.layout import STATISTICS, Rows, cloned
from fedsim.training.store import Store

_RECOMPUTE_BATCHES = 50
_RECOMPUTE_BATCH = 256
_CPU_ROOM = 16 * MB


class Scores(NamedTuple):
    """One value for each sample of a split."""

    loss: np.ndarray
    right: np.ndarray


class _Batch(NamedTuple):
    samples: np.ndarray
    client: int | None = None
    """Whose personal layers score it; None for the global model's."""


class Evaluator:
    """Scores the global model, and the clients' own models where they have any.

    Batches are cut before they are dealt to the workers, so placement changes no figure.
    """

    def __init__(
        self, job: Job, kit: Kit, engine: Engine, store: Store, reducer: Reducer, pulse: Pulse
    ) -> None:
        self._experiment = job.experiment
        self._traits = job.findings.traits
        self._kit = kit
        self._engine = engine
        self._store = store
        self._reducer = reducer
        self._pulse = pulse
        self._per_client = PerClient(job.experiment)
        dataset = job.experiment.dataset
        layout = kit.layout
        self._splits = {"test": dataset.test} | ({"val": dataset.val} if dataset.val else {})
        self._inputs = {s: Inputs(dataset, s, layout.device, layout.dtype) for s in self._splits.values()}
        gpu = gpu_room(job.findings.placement, layout.device)
        room = gpu.evaluation if gpu else _CPU_ROOM
        self._batch_size = int(np.clip(room // max(1, self._traits.sample_bytes), 32, 2048))

    def figures(self, model: Rows, homes: np.ndarray, last: bool) -> dict[str, float]:
        """The last round is scored in full precision, so that its figures are those of `model.pt`."""
        has_personal = self._kit.layout.has_personal
        figures: dict[str, float] = {}
        for name, split in self._splits.items():
            scores = self._score(model, split, self._global_batches(split), last)
            figures |= _means(name, scores)
            if has_personal:
                scores = self._score(model, split, self._personal_batches(split, homes), last)
                figures |= {PERSONAL_NAMES[key]: value for key, value in _means(name, scores).items()}
            if name == "test":
                figures |= self._per_client.figures(scores.right, has_personal)
        return figures

    def accuracy(self, model: Rows, last: bool) -> float:
        test = self._experiment.dataset.test
        return 100 * float(self._score(model, test, self._global_batches(test), last).right.mean())

    def _score(self, model: Rows, split: Split, batches: list[_Batch], last: bool) -> Scores:
        """Score this worker's batches, and return every worker's results."""
        layout = self._kit.layout
        engine = replace(self._engine, bf16=False) if last else self._engine
        rows = cloned(model)
        views = layout.views(rows)
        own_parts = {key: part for key, part in layout.parts(rows).items() if key.startswith("own/")}
        global_parts = layout.parts(model)
        results = torch.zeros(2, len(split), dtype=torch.float64, device=layout.device)
        labels = upload(split.labels, layout.device)
        layout.set_training(False)
        for samples, client in batches:
            if self._pulse.stop:
                break
            self._pulse.beat()
            if client is not None:
                for key, part in own_parts.items():
                    part.copy_(self._store.kept.get(key, {}).get(client, global_parts[key]))
            # Some models draw random numbers at test time too.
            seed_everything(int(samples[0]))
            filled = upload(np.resize(samples, max(len(samples), self._traits.smallest_batch)), layout.device)
            logits = engine.logits(views, self._inputs[split][filled][None])[0, : len(samples)]
            index = filled[: len(samples)]
            results[0, index] = nn.functional.cross_entropy(logits, labels[index], reduction="none").double()
            results[1, index] = (logits.argmax(1) == labels[index]).double()
        return Scores(*self._reducer.group.sum_on_host(results.cpu()).numpy())

    def _global_batches(self, split: Split) -> list[_Batch]:
        group = self._reducer.group
        return [_Batch(samples) for samples in self._cut(_mixed(split))[group.rank :: group.size]]

    def _personal_batches(self, split: Split, homes: np.ndarray) -> list[_Batch]:
        """Each client's samples, on the worker that has its layers."""
        owners = self._per_client.owners(split)
        order = _mixed(split)
        order = order[owners[order].argsort(kind="stable")]
        clients, starts = np.unique(owners[order], return_index=True)
        return [
            _Batch(samples, client)
            for client, own in zip(clients.tolist(), np.split(order, starts[1:]), strict=True)
            # A client that has only test samples has no layers, so any worker will do.
            if homes[client % len(homes)] == self._reducer.group.rank
            for samples in self._cut(own)
        ]

    def _cut(self, samples: np.ndarray) -> list[np.ndarray]:
        return np.array_split(samples, -(-len(samples) // self._batch_size))

    def with_fresh_statistics(self, model: Rows, weights: Tensor) -> Rows:
        """`model` with these weights, and with BatchNorm statistics recomputed for them on training data."""
        layout = self._kit.layout
        group = self._reducer.group
        fresh = cloned(model | {"weights": weights})
        momenta = {norm: norm.momentum for norm in self._norms_that_train()}
        # No noise would cover this pass over a private run's data.
        if not momenta or not layout.size["buffers"] or self._experiment.settings.stages.dp_clip:
            return fresh
        order = stream(self._experiment.settings.rounds.seed, "recompute").permutation(len(self._kit.inputs))
        order = order[: _RECOMPUTE_BATCHES * _RECOMPUTE_BATCH]
        batches = np.array_split(order, -(-len(order) // _RECOMPUTE_BATCH))
        # Of changes, so that a buffer which stays put comes through without rounding.
        mean_change = self._reducer.sum(layout.size["buffers"])
        layout.set_training(False)
        for norm in momenta:
            # At momentum 1 the running statistics are those of the latest batch alone.
            norm.train().momentum = 1.0
        for batch in batches[group.rank :: group.size]:
            if self._pulse.stop:
                break
            self._pulse.beat()
            seed_everything(int(batch[0]))
            rows = fresh | {kind: fresh[kind].clone() for kind in STATISTICS}
            inputs = self._kit.inputs[upload(batch, layout.device)]
            self._engine.logits(layout.views(rows), inputs[None], keep_buffers=True)
            mean_change.add(rows["buffers"] - fresh["buffers"], np.array([len(batch) / len(order)]))
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        fresh["buffers"] += mean_change.result()
        return fresh

    def _norms_that_train(self) -> list[nn.modules.batchnorm._NormBase]:
        """Not those that the user has frozen, or that the model's own `train` leaves in evaluation mode."""
        self._kit.layout.set_training(True)
        modules = self._kit.layout.model.modules()
        return [m for m in modules if isinstance(m, nn.modules.batchnorm._NormBase) and m.training]


def _mixed(split: Split) -> np.ndarray:
    """A fixed, shuffled order. A model that uses batch statistics would fail on a set sorted by class."""
    return stream(0, "evaluation").permutation(len(split))


def _means(split: str, scores: Scores) -> dict[str, float]:
    return {f"{split}_loss": float(scores.loss.mean()), f"{split}_acc": 100 * float(scores.right.mean())}
