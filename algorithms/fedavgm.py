from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Clients, Defaults, Message, Server, bounded
from fedsim.algorithms.fedavg import FedAvg


@dataclass(frozen=True)
class FedAvgM(FedAvg):
    """FedAvg with momentum on the server.

        u <- server_momentum * u + D;  x <- x + server_lr * u

    Hsu, Qi and Brown, "Measuring the effects of non-identical data distribution for federated visual
    classification" (2019).
    https://arxiv.org/abs/1909.06335
    """

    # The server's momentum multiplies the local step by up to ten.
    defaults: ClassVar[Defaults] = {"lr": 0.02}

    server_momentum: float = bounded(0.9, at_least=0, below=1)
    """The server's momentum factor."""

    def init(self, clients: Clients, server: Server) -> None:
        server.state["u"] = server.zeros()

    def update(self, server: Server, mean: Message) -> None:
        u = server.state["u"].mul_(self.server_momentum).add_(mean["delta"])
        server.x += self.server_lr * u
