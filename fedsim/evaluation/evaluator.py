"""Evaluation, shared between the workers. It works on copies, and changes no training state."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fedsim.data.dataset import Split
from fedsim.engine.facts import ModelFacts
from fedsim.engine.feed import Feed
from fedsim.engine.local_work import LocalWork
from fedsim.engine.passes import Passes
from fedsim.evaluation.own_models import OwnModels
from fedsim.evaluation.per_client import PerClient
from fedsim.evaluation.samples import Figures, SampleTable, Scored, finite
from fedsim.exchange.collectives import Group
from fedsim.experiment.experiment import Experiment
from fedsim.process.heartbeat import Heartbeat
from fedsim.runs.scores import Score
from fedsim.tasks.batch import map_tensors
from fedsim.tasks.built_in import for_evaluation
from fedsim.util.seeding import seed_everything, stream
from fedsim.util.tensors import Rows, cloned

_PERSONAL = {"test": "personal", "val": "personal_val"}


class Evaluator:
    """Scores the global model, and the clients' own models where they have any.

    Batches are cut before they are dealt to the workers, so placement changes no figure.
    """

    def __init__(
        self,
        experiment: Experiment,
        local: LocalWork,
        feed: Feed,
        facts: ModelFacts,
        batch_size: int,
        own_models: OwnModels,
        group: Group,
        heartbeat: Heartbeat,
    ) -> None:
        self._engine = local.passes.engine
        self._hooks = local.hooks
        self._task = for_evaluation(self._engine.layout.forward.task)
        self._facts = facts
        self._batch_size = batch_size
        self.own_models = own_models
        self._has_own = own_models.exist or "classify" in self._hooks.defined
        self._group = group
        self._heartbeat = heartbeat
        self._per_client = PerClient(experiment)
        dataset = experiment.dataset
        self._splits = {"test": dataset.test} | ({"val": dataset.val} if dataset.val else {})
        self._feeds = {split: feed.of(split) for split in self._splits.values()}

    def figures(self, model: Rows, worker_of: np.ndarray, last: bool) -> Figures:
        """The last round is scored in full precision, so that its figures are those of `model.pt`."""
        own = self._score_own(model, worker_of, last) if self._has_own else {}
        shared = {split: self._score_global(model, split, last) for split in self._splits.values()}
        return self._named(shared, own)

    def start_figures(self, model: Rows) -> Figures:
        """Of the model that every client starts from. It calls no hook, since those may count on a round."""
        shared = {split: self._score_global(model, split, last=False) for split in self._splits.values()}
        figures = self._named(shared, own=shared if self._has_own else {})
        return {column: finite(value) for column, value in figures.items()}

    def _named(self, shared: dict[Split, Scored], own: dict[Split, Scored]) -> Figures:
        """The columns for these results of the global model, and of the clients' own if they have any."""
        goal = self._task.goal
        figures: Figures = {}
        for scope, split in self._splits.items():
            scored = shared[split]
            found = scored.figures()
            figures |= _columns(scope, found)
            if own:
                figures |= _columns(_PERSONAL[scope], own[split].figures())
            elif goal != "loss":  # readers tell by personal_loss that clients have models of their own
                # Every sample is some client's. So where all use the global model, the two scores are one.
                figures |= _columns(_PERSONAL[scope], {goal: found.get(goal)})
            if scope == "test":
                figures |= self._per_client.figures(own.get(split, scored), self._has_own)
        return figures

    def swa_figures(self, averaged: Rows | None, last: bool) -> Figures:
        """The goal on the test set. It is None until the running average has begun."""
        found = self._score_global(averaged, self._splits["test"], last).figures() if averaged else {}
        return _columns("swa", {self._task.goal: found.get(self._task.goal)})

    def _score_global(self, model: Rows, split: Split, last: bool) -> Scored:
        batches = self._cut(mixed_order(split))[self._group.rank :: self._group.size]
        table = SampleTable(self._task, sum(map(len, batches)))
        self._score(self._passes(last), cloned(model), split, batches, table, classifies=False)
        return self._gathered(table, split)

    def _score_own(self, model: Rows, worker_of: np.ndarray, last: bool) -> dict[Split, Scored]:
        """Each client's samples, on the worker that has what the client keeps."""
        samples = {split: self._samples_by_client(split, worker_of) for split in self._splits.values()}
        tables = {
            split: SampleTable(self._task, sum(map(len, own.values()))) for split, own in samples.items()
        }
        clients = np.array(sorted({client for own in samples.values() for client in own}), int)
        passes = self._passes(last)
        classifies = "classify" in self._hooks.defined
        for client, rows in self._with_models(model, clients, len(worker_of), last):
            for split, own in samples.items():
                if client in own:
                    self._score(passes, rows, split, self._cut(own[client]), tables[split], classifies)
        return {split: self._gathered(table, split) for split, table in tables.items()}

    def _with_models(
        self, model: Rows, clients: np.ndarray, count: int, last: bool
    ) -> Iterable[tuple[int, Rows]]:
        """Clients beyond the first `count` have only test samples, and so only the global model."""
        yield from self.own_models.each(model, clients[clients < count], last)
        for client in clients[clients >= count].tolist():
            yield client, cloned(model)

    def _score(
        self,
        passes: Passes,
        model: Rows,
        split: Split,
        batches: list[np.ndarray],
        table: SampleTable,
        classifies: bool,
    ) -> None:
        """With `classifies`, the algorithm's `classify` takes the place of the model's head."""
        layout = self._engine.layout
        views = layout.views(model)
        layout.set_training(False)
        for samples in batches:
            if self._heartbeat.stop:
                break
            self._heartbeat.beat()
            # Some models draw random numbers at test time too.
            seed_everything(int(samples[0]))
            batch = self._feeds[split].plain(
                np.resize(samples, max(len(samples), self._facts.smallest_batch))
            )
            if classifies:
                output = self._hooks.classify(passes.frozen(model, batch).features[0])[None]
            else:
                output = passes.engine.output(views, batch)
            table.add(samples, *map_tensors(lambda rows: rows[0], (output, batch.fields)))

    def _passes(self, last: bool) -> Passes:
        return Passes(replace(self._engine, bf16=False) if last else self._engine)

    def _gathered(self, table: SampleTable, split: Split) -> Scored:
        return table.scored(self._group.all_gather(table.on_host()), len(split))

    def _samples_by_client(self, split: Split, worker_of: np.ndarray) -> dict[int, np.ndarray]:
        """For this worker's clients."""
        owners = self._per_client.owners(split)
        order = mixed_order(split)
        order = order[owners[order].argsort(kind="stable")]
        clients, starts = np.unique(owners[order], return_index=True)
        return {
            client: own
            for client, own in zip(clients.tolist(), np.split(order, starts[1:]), strict=True)
            # A client that has only test samples keeps nothing, so any worker will do.
            if worker_of[client % len(worker_of)] == self._group.rank
        }

    def _cut(self, samples: np.ndarray) -> list[np.ndarray]:
        return np.array_split(samples, -(-len(samples) // self._batch_size))


def mixed_order(split: Split) -> np.ndarray:
    """A fixed, shuffled order. A model that uses batch statistics would fail on a set sorted by class."""
    return stream(0, "evaluation").permutation(len(split))


def _columns(scope: str, figures: Figures) -> Figures:
    return {Score(scope, name).column: value for name, value in figures.items()}
