"""One class for each sample."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedsim.tasks.task import Task


@dataclass(frozen=True)
class Classification(Task):
    """Cross-entropy on [sample, class] logits, and the accuracy in percent."""

    metrics: ClassVar[tuple[str, ...]] = ("acc",)

    classes: int

    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(output, targets, reduction="none")

    def measure(self, output: Tensor, targets: Tensor) -> list[Tensor]:
        return [100.0 * (output.argmax(1) == targets)]

    def mislabel(self, targets: np.ndarray) -> np.ndarray:
        return self.classes - 1 - targets

    def made_up_targets(self, count: int, offset: int) -> Tensor:
        return (torch.arange(count) + offset) % self.classes
