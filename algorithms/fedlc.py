from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithm import Clients, Server, bounded
from fedsim.algorithms.fedavg import FedAvg

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class FedLC(FedAvg):
    """FedLC: in training, lower the logits of the classes that a client has few samples of.

        s_c <- s_c - strength * m_c^(-1/4)        (the client holds m_c samples of class c, or 1e-8 for none)

    Zhang et al., "Federated learning with label distribution skew via logits calibration" (2022).
    https://arxiv.org/abs/2209.00189
    """

    family: ClassVar[str] = "Local objectives"
    needs_classes: ClassVar[bool] = True

    strength: float = bounded(1.0, at_least=0)
    """How far the logits are moved."""

    def loss(self, clients: Clients, server: Server) -> Tensor:
        offsets = self.strength * clients.class_counts.clamp(min=1e-8) ** -0.25
        return clients.batch.loss(clients.batch.forward().output - offsets[:, None])
