"""An algorithm of one's own.

fedsim check examples/fedcm.py
fedsim run --algo examples/fedcm.py --blend 0.2 --dataset synthetic --partition dirichlet:0.1
"""

from dataclasses import dataclass
from typing import ClassVar

from fedsim import Clients, Message, Server, bounded
from fedsim.algorithms.fedavg import FedAvg


@dataclass(frozen=True)
class FedCM(FedAvg):
    """FedAvg with client-level momentum: each step leans towards the last round's mean gradient, d.

    g <- blend * g + (1 - blend) * d;  d <- mean((x - x_i) / reach_i)
    """

    defaults: ClassVar = {"momentum": 0.0}
    needs_reach: ClassVar = True

    blend: float = bounded(0.5, above=0, at_most=1)
    """The share of a client's own gradient in each step, where 1 is FedAvg."""

    def init(self, clients: Clients, server: Server) -> None:
        server.state["d"] = server.zeros()

    def correct(self, clients: Clients, server: Server) -> None:
        clients.grad = self.blend * clients.grad + (1 - self.blend) * server.state["d"]

    def send(self, clients: Clients, server: Server) -> Message:
        delta = clients.x - server.x
        return {"delta": delta, "gradient": -delta / clients.reach}

    def update(self, server: Server, mean: Message) -> None:
        super().update(server, mean)
        server.state["d"] = mean["gradient"]
