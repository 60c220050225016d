"""The interface between a learning problem and the engines, which know nothing of labels or losses."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor


class Batch(NamedTuple):
    """One step's samples. Each tensor is [client, sample, ...]."""

    inputs: Tensor
    targets: Tensor
    real: Tensor | None = None
    """False for the filler that evens out a short batch. None where there is no filler."""


class Task(ABC):
    """Scores a model's output. Each result has one value for each sample, so the engine can drop filler."""

    metrics: ClassVar[tuple[str, ...]]
    """What `measure` gives. Their means are logged as `train_NAME`, `test_NAME` and so on."""

    @abstractmethod
    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        """[sample] losses. A client descends on the mean over its batch."""

    @abstractmethod
    def measure(self, output: Tensor, targets: Tensor) -> list[Tensor]:
        """[sample] values for each of `metrics`."""

    @abstractmethod
    def mislabel(self, targets: np.ndarray) -> np.ndarray:
        """What a faulty client has in place of these targets."""

    @abstractmethod
    def made_up_targets(self, count: int, offset: int) -> Tensor:
        """Valid and varied targets on the CPU, to try a model with. Each `offset` gives other ones."""

    @property
    def scores(self) -> tuple[str, ...]:
        """The names of all that is logged."""
        return "loss", *self.metrics
