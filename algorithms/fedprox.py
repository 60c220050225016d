from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Clients, Server, bounded
from fedsim.algorithms.fedavg import FedAvg


@dataclass(frozen=True)
class FedProx(FedAvg):
    """FedAvg with a proximal term that keeps clients near the global model.

        g <- g + mu * (x_i - x)

    Li et al., "Federated optimization in heterogeneous networks" (2020).
    https://arxiv.org/abs/1812.06127
    """

    family: ClassVar[str] = "Local objectives"

    mu: float = bounded(0.01, at_least=0)
    """The weight of the proximal term."""

    def correct(self, clients: Clients, server: Server) -> None:
        clients.grad.add_(clients.x - server.x, alpha=self.mu)
