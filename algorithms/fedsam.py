from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Clients, Server, bounded
from fedsim.algorithms.fedavg import FedAvg


@dataclass(frozen=True)
class FedSAM(FedAvg):
    """FedSAM: step with the gradient at the worst point nearby, and so prefer flat minima.

        g <- g(x_i + rho * t^2 * g / |t * g|)

    t is 1. With --adaptive it is |x_i| + eta for weights, and 1 for biases.
    Caldarola et al., "Improving generalization in federated learning by seeking flat minima" (2022).
    https://arxiv.org/abs/2203.11834
    """

    family: ClassVar[str] = "Local objectives"

    rho: float | None = bounded(None, at_least=0)
    """How far to look (default: 0.1, or 0.7 with --adaptive)."""
    adaptive: bool = False
    """Look further along large weights (FedASAM)."""
    eta: float = bounded(0.2, at_least=0)
    """With --adaptive, what is added to each weight's size."""

    def correct(self, clients: Clients, server: Server) -> None:
        rho = (0.7 if self.adaptive else 0.1) if self.rho is None else self.rho
        if not self.adaptive:
            clients.batch.look_along(rho, normalise=True)
            return
        t = (clients.x.abs() + self.eta).where(clients.columns("*weight*"), 1)
        scaled = t * clients.grad
        length = scaled.norm(dim=1, keepdim=True).clamp(min=1e-16)
        clients.grad.copy_(clients.batch.gradient(clients.x.addcmul(t * scaled, rho / length)))
