"""One class for each sample."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.tasks.batch import each_sample
from fedsim.tasks.built_in import BuiltIn, Wanted
from fedsim.tasks.task import Fields


@dataclass(frozen=True)
class Classification(BuiltIn):
    """Cross-entropy on [sample, class] logits, and the accuracy in percent."""

    targets: ClassVar[str] = "classification"
    goal: ClassVar[str] = "acc"

    def wanted(self, batch: Fields) -> Wanted:
        return Wanted("class", self.data.classes, labels=self.data.label_values)

    @each_sample
    def loss(self, output: Tensor, batch: Fields) -> Tensor:
        return F.cross_entropy(output, batch["y"], reduction="none")

    @each_sample
    def measure(self, output: Tensor, batch: Fields) -> dict[str, Tensor]:
        return {"acc": 100.0 * (output.argmax(1) == batch["y"])}

    def mislabel(self, targets: np.ndarray) -> np.ndarray:
        return self.data.classes - 1 - targets

    def for_trial(self, batch: Fields, number: int) -> Fields:
        # A trained model has hardly any gradient on the true classes, and checks would compare rounding.
        places = torch.arange(len(batch["y"]), device=batch["y"].device)
        return batch | {"y": (places + number) % self.data.classes}
