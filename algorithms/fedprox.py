from dataclasses import dataclass

from fedsim.algorithm import Clients, Server
from fedsim.algorithms.fedavg import FedAvg
from fedsim.errors import require


@dataclass(frozen=True)
class FedProx(FedAvg):
    """FedAvg with a proximal term that keeps clients near the global model.

        g <- g + mu * (x_i - x)

    Li et al., "Federated optimization in heterogeneous networks" (2020).
    """

    mu: float = 0.01
    """The weight of the proximal term."""

    def validate(self, clients: int) -> None:
        super().validate(clients)
        require(self.mu >= 0, f"--mu must be at least 0, not {self.mu}")

    def correct(self, clients: Clients, server: Server) -> None:
        clients.grad.add_(clients.x - server.x, alpha=self.mu)
