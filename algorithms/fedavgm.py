from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Clients, Defaults, Message, Server
from fedsim.algorithms.fedavg import FedAvg
from fedsim.errors import require


@dataclass(frozen=True)
class FedAvgM(FedAvg):
    """FedAvg with momentum on the server.

        u <- server_momentum * u + D;  x <- x + server_lr * u

    Hsu, Qi and Brown, "Measuring the effects of non-identical data distribution for federated visual
    classification" (2019).
    """

    # The server's momentum multiplies the local step by up to ten.
    defaults: ClassVar[Defaults] = {"lr": 0.02}

    server_momentum: float = 0.9
    """The server's momentum factor."""

    def validate(self, clients: int) -> None:
        super().validate(clients)
        require(0 <= self.server_momentum < 1, "--server-momentum must be at least 0 and below 1")

    def init(self, clients: Clients, server: Server) -> None:
        server.state["u"] = server.zeros()

    def update(self, server: Server, mean: Message) -> None:
        server.x += self.server_lr * server.state["u"].mul_(self.server_momentum).add_(mean["delta"])
