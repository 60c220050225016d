from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithm import Clients, Server, bounded
from fedsim.algorithms.fedavg import FedAvg

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class FedRS(FedAvg):
    """FedRS: in training, shrink the logits of the classes that a client lacks.

        s_c <- alpha * s_c        (for each class c of which the client has no sample)

    Li and Zhan, "FedRS: federated learning with restricted softmax for label distribution non-IID data"
    (2021). https://doi.org/10.1145/3447548.3467254
    """

    family: ClassVar[str] = "Local objectives"
    needs_classes: ClassVar[bool] = True

    alpha: float = bounded(0.5, at_least=0, at_most=1)
    """What the logits of missing classes are multiplied by."""

    def loss(self, clients: Clients, server: Server) -> Tensor:
        logits = clients.batch.forward().output
        is_present = clients.class_counts[:, None] > 0
        return clients.batch.loss(logits.where(is_present, self.alpha * logits))
