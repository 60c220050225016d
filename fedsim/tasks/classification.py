"""One class for each sample."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedsim.tasks import metrics
from fedsim.tasks.batch import each_sample
from fedsim.tasks.built_in import Wanted
from fedsim.tasks.cross_entropy import CrossEntropy
from fedsim.tasks.task import Fields, Samples

_FEW_CLASSES = 20
"""AUC needs every sample's probability of every class."""
_POSITIVE_NAMES = ("yes", "y", "true", "t", "positive", "pos")
_RARE = 1 / 3


@dataclass(frozen=True)
class Classification(CrossEntropy):
    """Cross-entropy on [sample, class] logits.

    With two classes, F1 and AUC are those of the positive one. With more, they are means over the classes.
    """

    targets: ClassVar[str] = "classification"
    goal: ClassVar[str] = "acc"

    def wanted(self, batch: Fields) -> Wanted:
        return Wanted("class", self.data.outputs, labels=self.data.label_values)

    @each_sample
    def loss(self, output: Tensor, batch: Fields) -> Tensor:
        return self.cross_entropy(output, batch["y"])

    @each_sample
    def measure(self, output: Tensor, batch: Fields) -> dict[str, Tensor]:
        return {"acc": 100.0 * (output.argmax(1) == batch["y"])}

    def record(self, output: Tensor, batch: Fields) -> dict[str, Tensor]:
        kept = {"y": batch["y"], "predicted": output.argmax(1)}
        if self.data.outputs <= _FEW_CLASSES:
            # In fp32 all confident predictions would tie at 1.
            kept["probabilities"] = output.softmax(1, dtype=torch.float64)[:, : self.data.outputs]
        return kept

    def summarise(self, samples: Samples) -> dict[str, float]:
        classes = self.data.outputs
        y = samples["y"]
        actual = np.bincount(y, minlength=classes)
        predicted = np.bincount(samples["predicted"], minlength=classes)[:classes]
        right = np.bincount(y[y == samples["predicted"]], minlength=classes)
        scored = np.array([self._positive]) if classes == 2 else np.arange(classes)
        figures = {
            "balanced_acc": 100 * metrics.mean_ratio(right, actual),
            "f1": metrics.mean_ratio(2 * right[scored], (actual + predicted)[scored]),
        }
        if "probabilities" in samples:
            figures["auc"] = metrics.auc(samples["probabilities"][:, scored], y[:, None] == scored)
        return figures

    def for_trial(self, batch: Fields, number: int) -> Fields:
        # A trained model has hardly any gradient on the true classes, and checks would compare rounding.
        places = torch.arange(len(batch["y"]), device=batch["y"].device)
        return batch | {"y": (places + number) % self.data.outputs}

    @cached_property
    def _positive(self) -> int:
        """Of two classes the second, unless only the alphabet put a rare one first, as `sick` before `well`.

        The common class's F1 is high even for a model that never finds the rare one.
        """
        if self.data.label_values or self.data.class_names[1].lower() in _POSITIVE_NAMES:
            return 1
        sizes = self.data.class_sizes
        return 0 if sizes[0] < _RARE * sizes.sum() else 1
