from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Clients, Defaults, Message, Server, bounded
from fedsim.algorithms.fedavg import FedAvg


@dataclass(frozen=True)
class MimeLite(FedAvg):
    """MimeLite: every local step uses the server's momentum, which stays fixed for the round.

        g <- g + server_momentum * u;  x <- x + server_lr * D;  u <- server_momentum * u + c

    c is the cohort's mean gradient at x, on all of each client's data.
    Karimireddy et al., "Mime: mimicking centralized stochastic algorithms in federated learning" (2020).
    https://arxiv.org/abs/2008.03606
    """

    family: ClassVar[str] = "Server rules"
    # The server's momentum takes the place of the clients'.
    defaults: ClassVar[Defaults] = {"momentum": 0.0, "lr": 0.02}
    needs_sgd: ClassVar[bool] = True

    server_momentum: float = bounded(0.9, at_least=0, below=1)
    """The server's momentum factor."""

    def init(self, clients: Clients, server: Server) -> None:
        server.state["u"] = server.zeros()

    def correct(self, clients: Clients, server: Server) -> None:
        clients.grad.add_(server.state["u"], alpha=self.server_momentum)

    def send(self, clients: Clients, server: Server) -> Message:
        return {"delta": clients.x - server.x, "gradient": clients.full_gradient(server.x)}

    def update(self, server: Server, mean: Message) -> None:
        super().update(server, mean)
        server.state["u"].mul_(self.server_momentum).add_(mean["gradient"])
