"""Evaluation, shared between the workers. It works on copies, and changes no training state."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedsim.data.dataset import Split
from fedsim.engine.engines import Engine
from fedsim.engine.facts import ModelFacts
from fedsim.engine.feed import Feed
from fedsim.evaluation.per_client import PerClient
from fedsim.evaluation.samples import Figures, SampleTable, Scored
from fedsim.exchange.exchange import Reducer
from fedsim.experiment.experiment import Experiment
from fedsim.process.heartbeat import Heartbeat
from fedsim.runs.scores import Score
from fedsim.state.store import ClientStore
from fedsim.tasks.batch import map_tensors
from fedsim.tasks.built_in import for_evaluation
from fedsim.util.seeding import seed_everything, stream
from fedsim.util.tensors import Rows, cloned

_PERSONAL = {"test": "personal", "val": "personal_val"}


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
        feed: Feed,
        facts: ModelFacts,
        batch_size: int,
        store: ClientStore,
        reducer: Reducer,
        heartbeat: Heartbeat,
    ) -> None:
        self._engine = engine
        self._task = for_evaluation(engine.layout.forward.task)
        self._facts = facts
        self._batch_size = batch_size
        self._store = store
        self._group = reducer.group
        self._heartbeat = heartbeat
        self._per_client = PerClient(experiment)
        dataset = experiment.dataset
        self._splits = {"test": dataset.test} | ({"val": dataset.val} if dataset.val else {})
        self._feeds = {split: feed.of(split) for split in self._splits.values()}

    def figures(self, model: Rows, worker_of: np.ndarray, last: bool) -> Figures:
        """The last round is scored in full precision, so that its figures are those of `model.pt`."""
        has_personal = self._engine.layout.has_personal
        figures: Figures = {}
        for scope, split in self._splits.items():
            scored = self._score(model, split, self._global_batches(split), last)
            figures |= _columns(scope, scored.figures())
            if has_personal:
                scored = self._score(model, split, self._personal_batches(split, worker_of), last)
                figures |= _columns(_PERSONAL[scope], scored.figures())
            if scope == "test":
                figures |= self._per_client.figures(scored, has_personal)
        return figures

    def swa_figures(self, averaged: Rows | None, last: bool) -> Figures:
        """The goal on the test set. It is None until the running average has begun."""
        test = self._splits["test"]
        found = self._score(averaged, test, self._global_batches(test), last).figures() if averaged else {}
        return _columns("swa", {self._task.goal: found.get(self._task.goal)})

    def _score(self, model: Rows, split: Split, batches: list[_Batch], last: bool) -> Scored:
        """Score this worker's batches, and return every worker's results."""
        layout = self._engine.layout
        engine = replace(self._engine, bf16=False) if last else self._engine
        feed = self._feeds[split]
        rows = cloned(model)
        views = layout.views(rows)
        parts = layout.parts(rows)
        global_parts = layout.parts(model)
        kept = self._store.kept()
        table = SampleTable(self._task, sum(len(batch.samples) for batch in batches))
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
            table.add(
                samples, *map_tensors(lambda rows: rows[0], (engine.output(views, batch), batch.fields))
            )
        return table.scored(self._group.all_gather(table.on_host()), len(split))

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


def _columns(scope: str, figures: Figures) -> Figures:
    return {Score(scope, name).column: value for name, value in figures.items()}
