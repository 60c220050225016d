from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Clients, Defaults, Message, Server
from fedsim.algorithms.fedavg import FedAvg
from fedsim.errors import require


@dataclass(frozen=True)
class FedDyn(FedAvg):
    """FedDyn: a regulariser for each client that aligns its optimum with the global one.

        g <- g + alpha * (x_i - x + h_i)
        h_i <- h_i + x_i - x;  x <- x + server_lr * (D + (sum of h_i over all clients) / N)

    Acar et al., "Federated learning based on dynamic regularization" (2021).
    """

    # The rule assumes that clients nearly solve their local problem; after a few steps it oscillates.
    defaults: ClassVar[Defaults] = {"weighting": "uniform", "tau": 64}
    needs_mean: ClassVar[bool] = True

    alpha: float = 0.01
    """The weight of the regulariser."""

    def validate(self, clients: int) -> None:
        super().validate(clients)
        require(self.alpha > 0, f"--alpha must be above 0, not {self.alpha}")

    def init(self, clients: Clients, server: Server) -> None:
        clients.state["h"] = clients.zeros()
        server.state["h"] = server.zeros()

    def correct(self, clients: Clients, server: Server) -> None:
        clients.grad.add_((clients.x - server.x).add_(clients.state["h"]), alpha=self.alpha)

    def send(self, clients: Clients, server: Server) -> Message:
        delta = clients.x - server.x
        clients.state["h"] += delta
        return {"delta": delta}

    def update(self, server: Server, mean: Message) -> None:
        server.state["h"] += server.fraction * mean["delta"]
        server.x += self.server_lr * (mean["delta"] + server.state["h"])
