"""Each client's goal: measured on its own test samples, estimated where that is sound, or left out."""

import warnings
from contextlib import suppress
from functools import cached_property

import numpy as np

from fedsim.data.dataset import Split
from fedsim.errors import BadInput
from fedsim.evaluation.samples import Figures, Scored, scoring_of
from fedsim.experiment.experiment import Experiment
from fedsim.runs.scores import Score
from fedsim.tasks.classification import Classification
from fedsim.tasks.task import Ratio
from fedsim.util.seeding import stream

# A client's accuracy is unknown if the test set lacks the classes of more of its samples than this.
_MOST_UNTESTED = 0.1


class PerClient:
    """Ties a split's samples to the clients.

    fedsim's own partitions look only at classes, or at the groups that stand in for them. So clients differ
    in nothing but their mix, and any test sample of a class stands for theirs.
    Natural clients may differ in any way at all.
    """

    def __init__(self, experiment: Experiment) -> None:
        self._test = experiment.dataset.test
        self._class_counts = experiment.class_counts
        self._seed = experiment.settings.rounds.seed
        self._natural = experiment.settings.data.partition == "natural"
        self._owners: dict[Split, np.ndarray] = {}

    def owners(self, split: Split) -> np.ndarray:
        """Each sample's client: the data's own, or else each class dealt out as its training samples are."""
        if self._natural and split.owners is not None:
            return split.owners
        if split not in self._owners:
            self._owners[split] = self._deal(split)
        return self._owners[split]

    def figures(self, scored: Scored, own_models: bool) -> Figures:
        """The mean of the task's goal over all clients, and over the worst tenth."""
        goal = scored.task.goal
        if self._natural and self._test.owners is None:
            return {}
        if self._natural:
            values = self._measure(scored)
        elif self._class_mixes is None:
            return {}
        elif own_models:
            values = self._measure(scored)
        elif isinstance(scored.task, Classification) and isinstance(scored.means.get(goal), np.ndarray):
            values = self._estimate(scored.means[goal], self._class_mixes)
        else:
            return {}
        columns = Score("client", goal).column, Score("worst", goal).column
        if not len(values):
            return dict.fromkeys(columns)
        worst_first = np.sort(values)
        if scoring_of(scored.task).direction(columns[0]) == "lower":
            worst_first = worst_first[::-1]
        worst = worst_first[: -(-len(values) // 10)]
        return dict(zip(columns, (float(values.mean()), float(worst.mean())), strict=True))

    def _measure(self, scored: Scored) -> np.ndarray:
        """The goal of each client for whose test samples it is defined."""
        owners = self.owners(self._test)
        goal = scored.task.goal
        if goal in scored.means:
            values = scored.means[goal]
            total, items = values if isinstance(values, Ratio) else (values, None)
            counts = np.bincount(owners, items)
            return np.bincount(owners, total)[counts > 0] / counts[counts > 0]
        order = owners.argsort(kind="stable")
        found = []
        for samples in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            # A metric may refuse, or warn of, a client that has a single class.
            with suppress(BadInput), warnings.catch_warnings(action="ignore"):
                found.append(scored.of(samples).figures().get(goal))
        return np.array([value for value in found if value is not None])

    def _estimate(self, values: np.ndarray, mixes: np.ndarray) -> np.ndarray:
        classes = mixes.shape[1]
        counts = np.bincount(self._test.groups, minlength=classes)
        by_class = np.bincount(self._test.groups, values, minlength=classes) / np.maximum(counts, 1)
        return mixes @ by_class

    @cached_property
    def _class_mixes(self) -> np.ndarray | None:
        """[client, class] each client's mix of the classes that are tested; None if too few are."""
        is_tested = np.isin(np.arange(self._class_counts.shape[1]), self._test.groups)
        tested = self._class_counts * is_tested
        if (tested.sum(1) < (1 - _MOST_UNTESTED) * self._class_counts.sum(1)).any():
            return None
        return tested / tested.sum(1, keepdims=True)

    def _deal(self, split: Split) -> np.ndarray:
        owners = np.zeros(len(split), int)
        for label, held in enumerate(self._class_counts.cumsum(0).T):
            samples = stream(self._seed, "owners", label).permutation(np.flatnonzero(split.groups == label))
            places = (np.arange(len(samples)) + 0.5) / max(1, len(samples)) * held[-1]
            owners[samples] = np.searchsorted(held, places)
        return owners
