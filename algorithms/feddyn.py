from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Clients, Defaults, Message, Server, bounded
from fedsim.algorithms.fedavg import FedAvg


@dataclass(frozen=True)
class FedDyn(FedAvg):
    """FedDyn: a regulariser for each client that aligns its optimum with the global one.

        g <- g + alpha * (x_i - x + h_i)
        h_i <- h_i + x_i - x;  x <- x + server_lr * (D + (sum of h_i over all clients) / N)

    Acar et al., "Federated learning based on dynamic regularization" (2021).
    https://arxiv.org/abs/2111.04263
    """

    defaults: ClassVar[Defaults] = {"weighting": "uniform"}
    needs_mean: ClassVar[bool] = True

    # The mean h is a momentum that keeps about 1 - alpha * reach of itself each round. The paper's 0.01
    # damps it over hundreds of local steps; over 8 it keeps 97%, and the model oscillates.
    alpha: float = bounded(1.0, above=0)
    """The weight of the regulariser."""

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
