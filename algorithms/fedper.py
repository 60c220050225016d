from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithm import bounded, last_layers
from fedsim.algorithms.fedavg import FedAvg

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class FedPer(FedAvg):
    """FedPer: FedAvg on the model's body, while each client keeps a head of its own.

    Arivazhagan et al., "Federated learning with personalization layers" (2019).
    https://arxiv.org/abs/1912.00818
    """

    family: ClassVar[str] = "Personalised"

    head_layers: int = bounded(1, at_least=0)
    """How many of the last dense or convolutional layers are the head."""

    def personal_layers(self, model: nn.Module) -> list[nn.Module]:
        return last_layers(model, self.head_layers)
