from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithm import bounded, last_layers
from fedsim.algorithms.fedavg import FedAvg

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class LGFedAvg(FedAvg):
    """LG-FedAvg: FedAvg on the last layers, while each client keeps a body of its own.

    Liang et al., "Think locally, act globally: federated learning with local and global
    representations" (2020).
    https://arxiv.org/abs/2001.01523
    """

    family: ClassVar[str] = "Personalised"

    shared: int = bounded(1, at_least=0)
    """How many of the last dense or convolutional layers are averaged."""

    def personal_layers(self, model: nn.Module) -> list[nn.Module]:
        shared = set(last_layers(model, self.shared))
        return [module for module in model.modules() if shared.isdisjoint(module.modules())]
