"""What the tasks share whose targets are classes: of a sample, a token or a pixel."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.data.dataset import IGNORED
from fedsim.tasks.built_in import BuiltIn, given_weights, target_pieces
from fedsim.tasks.task import Ratio


@dataclass(frozen=True)
class CrossEntropy(BuiltIn):
    percent: ClassVar[tuple[str, ...]] = ("acc", "balanced_acc")

    class_weights: str | None = None
    label_smoothing: float = 0.0

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Of each target, with the classes on axis 1 of the logits. An ignored target has 0."""
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=self.label_smoothing)
        if self._weights is None:
            return losses
        # Not divided by the batch's weights, which on a client with one class would cancel them.
        return losses * self._weights[targets.clamp(min=0)]

    def mislabel(self, targets: np.ndarray) -> np.ndarray:
        return np.where(targets == IGNORED, targets, self.data.outputs - 1 - targets)

    @cached_property
    def _weights(self) -> Tensor | None:
        if self.class_weights is None:
            return None
        weights = given_weights(self.class_weights, self.data)
        if weights is None:
            counts = np.zeros(self.data.outputs)
            for targets in target_pieces(self.data):
                counts += np.bincount(targets[targets != IGNORED], minlength=len(counts))
            weights = counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)
        return torch.tensor(weights, dtype=torch.float32, device=self.device)


def over_targets(values: Tensor, targets: Tensor) -> Ratio:
    """For a mean over the tokens or pixels that have a target. `values` are 0 for the others."""
    return Ratio(values.flatten(1).sum(1), (targets != IGNORED).flatten(1).sum(1))
