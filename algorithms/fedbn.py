from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithm import is_norm
from fedsim.algorithms.fedavg import FedAvg

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class FedBN(FedAvg):
    """FedBN: FedAvg in which normalisation layers stay on each client.

    The clients' own models are scored as personal_acc, and the global model as test_acc.

    Li et al., "FedBN: federated learning on non-IID features via local batch normalization" (2021).
    https://arxiv.org/abs/2102.07623
    """

    family: ClassVar[str] = "Personalised"

    def personal(self, module: nn.Module) -> bool:
        return is_norm(module)
