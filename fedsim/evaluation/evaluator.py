"""Evaluation, shared between the workers. It works on copies, and changes no training state."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from fedsim.data.dataset import Split
from fedsim.engine.engines import Engine
from fedsim.engine.facts import ModelFacts
from fedsim.engine.feed import Feed
from fedsim.evaluation.per_client import PerClient
from fedsim.exchange.exchange import Reducer
from fedsim.experiment.experiment import Experiment
from fedsim.process.heartbeat import Heartbeat
from fedsim.runs.metrics import PERSONAL_NAMES
from fedsim.state.store import ClientStore
from fedsim.tasks.batch import for_clients
from fedsim.util.seeding import seed_everything, stream
from fedsim.util.tensors import Rows, cloned, upload

Scores = dict[str, np.ndarray]
"""The loss and each of the task's metrics, for each sample of a split."""


class _Batch(NamedTuple):
    samples: np.ndarray
    client: int | None = None
    """Whose personal layers score it; None for the global model's."""


class Evaluator:
    """Scores the global model, and the clients' own models where they have any.

    Batches are cut before they are dealt to the workers, so placement changes no figure.
    """

    def __init__(
        self,
        experiment: Experiment,
        engine: Engine,
        facts: ModelFacts,
        batch_size: int,
        store: ClientStore,
        reducer: Reducer,
        heartbeat: Heartbeat,
    ) -> None:
        self._engine = engine
        self._task = engine.layout.forward.task
        self._facts = facts
        self._batch_size = batch_size
        self._store = store
        self._group = reducer.group
        self._heartbeat = heartbeat
        self._per_client = PerClient(experiment)
        dataset = experiment.dataset
        layout = engine.layout
        self._splits = {"test": dataset.test} | ({"val": dataset.val} if dataset.val else {})
        self._feeds = {
            split: Feed(dataset, split, layout.device, layout.dtype) for split in self._splits.values()
        }

    def figures(self, model: Rows, worker_of: np.ndarray, last: bool) -> dict[str, float]:
        """The last round is scored in full precision, so that its figures are those of `model.pt`."""
        has_personal = self._engine.layout.has_personal
        figures: dict[str, float] = {}
        for prefix, split in self._splits.items():
            scores = self._score(model, split, self._global_batches(split), last)
            figures |= {f"{prefix}_{name}": mean for name, mean in _means(scores).items()}
            if has_personal:
                scores = self._score(model, split, self._personal_batches(split, worker_of), last)
                figures |= {PERSONAL_NAMES[f"{prefix}_{name}"]: mean for name, mean in _means(scores).items()}
            if prefix == "test":
                figures |= self._per_client.figures(scores["acc"], has_personal)
        return figures

    def test_scores(self, model: Rows, last: bool) -> dict[str, float]:
        test = self._splits["test"]
        return _means(self._score(model, test, self._global_batches(test), last))

    def _score(self, model: Rows, split: Split, batches: list[_Batch], last: bool) -> Scores:
        """Score this worker's batches, and return every worker's results."""
        layout = self._engine.layout
        task = self._task
        names = layout.forward.score_names
        engine = replace(self._engine, bf16=False) if last else self._engine
        feed = self._feeds[split]
        rows = cloned(model)
        views = layout.views(rows)
        parts = layout.parts(rows)
        global_parts = layout.parts(model)
        kept = self._store.kept()
        results = torch.zeros(len(names), len(split), dtype=torch.float64, device=layout.device)
        layout.set_training(False)
        for samples, client in batches:
            if self._heartbeat.stop:
                break
            self._heartbeat.beat()
            if client is not None:
                for key in self._store.schema.personal:
                    parts[key].copy_(kept.get(key, {}).get(client, global_parts[key]))
            # Some models draw random numbers at test time too.
            seed_everything(int(samples[0]))
            batch = feed.plain(np.resize(samples, max(len(samples), self._facts.smallest_batch)))
            output = engine.output(views, batch)
            scores = [engine.losses(output, batch), *for_clients(task.measure, output, batch).values()]
            results[:, upload(samples, layout.device)] = torch.cat(scores)[:, : len(samples)].double()
        return dict(zip(names, self._group.sum_on_host(results.cpu()).numpy(), strict=True))

    def _global_batches(self, split: Split) -> list[_Batch]:
        group = self._group
        return [_Batch(samples) for samples in self._cut(_mixed(split))[group.rank :: group.size]]

    def _personal_batches(self, split: Split, worker_of: np.ndarray) -> list[_Batch]:
        """Each client's samples, on the worker that has its layers."""
        owners = self._per_client.owners(split)
        order = _mixed(split)
        order = order[owners[order].argsort(kind="stable")]
        clients, starts = np.unique(owners[order], return_index=True)
        return [
            _Batch(samples, client)
            for client, own in zip(clients.tolist(), np.split(order, starts[1:]), strict=True)
            # A client that has only test samples has no layers, so any worker will do.
            if worker_of[client % len(worker_of)] == self._group.rank
            for samples in self._cut(own)
        ]

    def _cut(self, samples: np.ndarray) -> list[np.ndarray]:
        return np.array_split(samples, -(-len(samples) // self._batch_size))


def _mixed(split: Split) -> np.ndarray:
    """A fixed, shuffled order. A model that uses batch statistics would fail on a set sorted by class."""
    return stream(0, "evaluation").permutation(len(split))


def _means(scores: Scores) -> dict[str, float]:
    return {name: float(values.mean()) for name, values in scores.items()}
