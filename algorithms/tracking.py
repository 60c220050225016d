from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Algorithm, Clients, Message, Server
from fedsim.orders import Gossip, Order


@dataclass(frozen=True)
class Tracking(Algorithm):
    """Gradient tracking: gossip in which each client also follows an estimate y_i of the mean change.

        y_i <- (sum over j of W_ij * y_j) + u_i - (the last round's u_i)
        x_i <- sum over j of W_ij * (x_j + y_j)

    u_i is the change that the local steps made from x_i. Both x and y travel, so it sends twice the bytes.
    Pu and Nedic, "Distributed stochastic gradient tracking methods" (2021).
    https://arxiv.org/abs/1805.11454
    """

    family: ClassVar[str] = "Decentralised"
    order: ClassVar[type[Order]] = Gossip

    def init(self, clients: Clients, server: Server) -> None:
        clients.state["u"] = clients.zeros()
        server.state["y"] = server.zeros()

    def send(self, clients: Clients, server: Server) -> Message:
        correction = server.state["y"] - clients.state["u"]
        u = clients.state["u"].copy_(clients.x).sub_(server.x)
        return {"x": clients.x + correction, "y": correction.add_(u)}

    def update(self, server: Server, mean: Message) -> None:
        server.x.copy_(mean["x"])
        server.state["y"].copy_(mean["y"])
