"""What the tasks share whose targets are classes: of a sample, a token or a pixel."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from fedsim.data.dataset import IGNORED
from fedsim.tasks.built_in import WithClasses
from fedsim.tasks.task import Ratio


@dataclass(frozen=True)
class CrossEntropy(WithClasses):
    """A task that gives a score for each class, of which one is right."""

    percent: ClassVar[tuple[str, ...]] = ("acc", "balanced_acc")

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Of each target, with the classes on axis 1 of the logits. An ignored target has 0."""
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=self.label_smoothing)
        if self._weights is None:
            return losses
        # Not divided by the batch's weights, which on a client with one class would cancel them.
        return losses * self._weights[targets.clamp(min=0)]

    def mislabel(self, targets: np.ndarray) -> np.ndarray:
        return np.where(targets == IGNORED, targets, self.data.outputs - 1 - targets)

    def _balanced_weights(self) -> np.ndarray:
        """With these, each class that has training samples counts equally."""
        counts = np.zeros(self.data.outputs)
        for targets in self._target_pieces():
            counts += np.bincount(targets[targets != IGNORED], minlength=len(counts))
        return counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)


def over_targets(values: Tensor, targets: Tensor) -> Ratio:
    """For a mean over the tokens or pixels that have a target. `values` are 0 for the others."""
    return Ratio(values.flatten(1).sum(1), (targets != IGNORED).flatten(1).sum(1))
