from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedsim.algorithm import Clients, Message, Server
from fedsim.algorithms.fedavg import FedAvg
from fedsim.errors import require

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class FedAdam(FedAvg):
    """FedAdam: Adam on the server, without bias correction.

        m <- beta1 * m + (1 - beta1) * D;  v <- beta2 * v + (1 - beta2) * D^2
        x <- x + server_lr * m / (sqrt(v) + eps)        (v starts at eps^2)

    Reddi et al., "Adaptive federated optimization" (2021).
    """

    server_lr: float = 0.01
    """The rate of the server's step."""
    beta1: float = 0.9
    """The decay of the first moment."""
    beta2: float = 0.99
    """The decay of the second moment."""
    eps: float = 1e-3
    """Bounds the step where the second moment is small (the paper's tau)."""

    def validate(self, clients: int) -> None:
        super().validate(clients)
        require(0 <= self.beta1 < 1 and 0 <= self.beta2 < 1, "--beta1 and --beta2 must lie in [0, 1)")
        require(self.eps > 0, "--eps must be above 0")

    def init(self, clients: Clients, server: Server) -> None:
        server.state["m"] = server.zeros()
        server.state["v"] = server.zeros() + self.eps**2

    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        return v.lerp(squared, 1 - self.beta2)

    def update(self, server: Server, mean: Message) -> None:
        m = server.state["m"].lerp_(mean["delta"], 1 - self.beta1)
        v = server.state["v"] = self.second_moment(server.state["v"], mean["delta"].square())
        server.x += self.server_lr * m / (v.sqrt() + self.eps)
