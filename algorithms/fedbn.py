from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedsim.algorithms.fedavg import FedAvg

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class FedBN(FedAvg):
    """FedBN: FedAvg in which normalisation layers stay on each client.

    Each test sample is classified by the model of a client that holds data like it.
    Li et al., "FedBN: federated learning on non-IID features via local batch normalization" (2021).
    """

    def personal(self, module: nn.Module) -> bool:
        from torch import nn

        return isinstance(module, nn.modules.batchnorm._NormBase | nn.GroupNorm | nn.LayerNorm | nn.RMSNorm)
