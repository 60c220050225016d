"""Any number of labels for each sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from fedsim.tasks import metrics
from fedsim.tasks.batch import each_sample
from fedsim.tasks.built_in import Wanted, WithClasses
from fedsim.tasks.task import Fields, Samples


@dataclass(frozen=True)
class Multilabel(WithClasses):
    """Binary cross-entropy on [sample, label] logits. A label is predicted where its logit is above 0."""

    targets: ClassVar[str] = "multilabel"
    goal: ClassVar[str] = "f1"
    better: ClassVar[Mapping[str, Literal["higher", "lower"]]] = {"micro_f1": "higher", "map": "higher"}
    percent: ClassVar[tuple[str, ...]] = ("acc",)

    def wanted(self, batch: Fields) -> Wanted:
        return Wanted("label", self.data.outputs)

    @each_sample
    def loss(self, output: Tensor, batch: Fields) -> Tensor:
        y = batch["y"]
        smoothed = y + self.label_smoothing * (0.5 - y) if self.label_smoothing else y
        weights = None if self._weights is None else self._weights.where(y > 0, 1)
        return F.binary_cross_entropy_with_logits(output, smoothed, weights, reduction="none").mean(1)

    @each_sample
    def measure(self, output: Tensor, batch: Fields) -> dict[str, Tensor]:
        return {"acc": (100.0 * ((output > 0) == (batch["y"] > 0))).mean(1)}

    def record(self, output: Tensor, batch: Fields) -> dict[str, Tensor]:
        return {"y": batch["y"] > 0, "logits": output}

    def summarise(self, samples: Samples) -> dict[str, float]:
        y = samples["y"]
        predicted = samples["logits"] > 0
        right = (y & predicted).sum(0)
        both = y.sum(0) + predicted.sum(0)
        return {
            "f1": metrics.mean_ratio(2 * right, both),
            "micro_f1": metrics.mean_ratio(2 * right.sum(keepdims=True), both.sum(keepdims=True)),
            "auc": metrics.auc(samples["logits"], y),
            "map": metrics.average_precision(samples["logits"], y),
        }

    def mislabel(self, targets: np.ndarray) -> np.ndarray:
        return 1 - targets

    def _balanced_weights(self) -> np.ndarray:
        """For each label's positives. Its negatives have 1."""
        positives = sum(np.count_nonzero(targets, axis=0) for targets in self._target_pieces())
        return np.maximum(len(self.data.train) - positives, 1) / np.maximum(positives, 1)
