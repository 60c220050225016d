from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Algorithm, Clients, Message, Server
from fedsim.orders import Order, PushSum


@dataclass(frozen=True)
class SGP(Algorithm):
    """Stochastic gradient push: gossip on a graph with one-way edges, whose bias a weight w_i cancels.

        y_i <- sum over j of W_ij * (y_j + u_j);  w_i <- sum over j of W_ij * w_j;  x_i = y_i / w_i

    u_j is the change that the local steps made, and each client splits what it sends equally.
    Assran et al., "Stochastic gradient push for distributed deep learning" (2019).
    https://arxiv.org/abs/1811.10792
    """

    family: ClassVar[str] = "Decentralised"
    order: ClassVar[type[Order]] = PushSum

    def init(self, clients: Clients, server: Server) -> None:
        server.state["w"] = server.x.new_ones(1)

    def send(self, clients: Clients, server: Server) -> Message:
        w = server.state["w"]
        change = clients.x - server.x
        return {"x": change.addcmul_(w, server.x), "w": w.expand(len(change), 1)}

    def update(self, server: Server, mean: Message) -> None:
        server.x.copy_(mean["x"]).div_(mean["w"])
        server.state["w"].copy_(mean["w"])
