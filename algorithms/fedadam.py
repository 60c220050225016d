from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedsim.algorithm import Clients, Message, Server, bounded
from fedsim.algorithms.fedavg import FedAvg

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class FedAdam(FedAvg):
    """FedAdam: Adam on the server, without bias correction.

        m <- beta1 * m + (1 - beta1) * D;  v <- beta2 * v + (1 - beta2) * D^2
        x <- x + server_lr * m / (sqrt(v) + eps)        (v starts at eps^2)

    Reddi et al., "Adaptive federated optimization" (2021).
    https://arxiv.org/abs/2003.00295
    """

    server_lr: float = 0.01
    """The rate of the server's step."""
    beta1: float = bounded(0.9, at_least=0, below=1)
    """The decay of the first moment."""
    beta2: float = bounded(0.99, at_least=0, below=1)
    """The decay of the second moment."""
    eps: float = bounded(1e-3, above=0)
    """Bounds the step where the second moment is small (the paper's tau)."""

    def init(self, clients: Clients, server: Server) -> None:
        server.state["m"] = server.zeros()
        server.state["v"] = server.zeros() + self.eps**2

    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        return v.lerp(squared, 1 - self.beta2)

    def update(self, server: Server, mean: Message) -> None:
        m = server.state["m"].lerp_(mean["delta"], 1 - self.beta1)
        v = self.second_moment(server.state["v"], mean["delta"].square())
        server.state["v"] = v
        server.x += self.server_lr * m / (v.sqrt() + self.eps)
