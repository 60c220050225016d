"""Each client's accuracy: measured on its own test samples, estimated where that is sound, or left out."""

from functools import cached_property

import numpy as np

from fedsim.data.dataset import Split
from fedsim.experiment.experiment import Experiment
from fedsim.util.seeding import stream

# A client's accuracy is unknown if the test set lacks the classes of more of its samples than this.
_MOST_UNTESTED = 0.1


class PerClient:
    """Ties a split's samples to the clients.

    fedsim's own partitions look only at labels, so clients differ in nothing but their mix of classes, and
    any test sample of a class stands for theirs. Natural clients may differ in any way at all.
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

    def figures(self, right: np.ndarray, own_models: bool) -> dict[str, float]:
        """The mean accuracy of all clients and of the worst tenth. `right` is 100 or 0 for each sample."""
        if self._natural and self._test.owners is None:
            return {}
        if self._natural:
            accuracies = self._measure(right)
        elif self._class_mixes is None:
            return {}
        elif own_models:
            accuracies = self._measure(right)
        else:
            accuracies = self._estimate(right, self._class_mixes)
        worst = np.sort(accuracies)[: -(-len(accuracies) // 10)]
        return {"client_acc": float(accuracies.mean()), "client_acc_worst": float(worst.mean())}

    def _measure(self, right: np.ndarray) -> np.ndarray:
        """The accuracy of each client that has test samples."""
        owners = self.owners(self._test)
        counts = np.bincount(owners)
        return np.bincount(owners, right)[counts > 0] / counts[counts > 0]

    def _estimate(self, right: np.ndarray, mixes: np.ndarray) -> np.ndarray:
        classes = mixes.shape[1]
        counts = np.bincount(self._test.labels, minlength=classes)
        by_class = np.bincount(self._test.labels, right, minlength=classes) / np.maximum(counts, 1)
        return mixes @ by_class

    @cached_property
    def _class_mixes(self) -> np.ndarray | None:
        """[client, class] each client's mix of the classes that are tested; None if too few are."""
        is_tested = np.isin(np.arange(self._class_counts.shape[1]), self._test.labels)
        tested = self._class_counts * is_tested
        if (tested.sum(1) < (1 - _MOST_UNTESTED) * self._class_counts.sum(1)).any():
            return None
        return tested / tested.sum(1, keepdims=True)

    def _deal(self, split: Split) -> np.ndarray:
        owners = np.zeros(len(split), int)
        for label, held in enumerate(self._class_counts.cumsum(0).T):
            samples = stream(self._seed, "owners", label).permutation(np.flatnonzero(split.labels == label))
            places = (np.arange(len(samples)) + 0.5) / max(1, len(samples)) * held[-1]
            owners[samples] = np.searchsorted(held, places)
        return owners
