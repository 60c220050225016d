from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Algorithm, Clients, Message, Server


@dataclass(frozen=True)
class CoCoD(Algorithm):
    """CoCoD-SGD: add each client's latest progress to the average that was taken meanwhile.

        x_i <- z + (x_i - s_i);  s_i <- x_i;  z <- mean s_i        (used at the next average)

    Shen et al., "Faster distributed deep net training: computation and communication decoupled
    stochastic gradient descent" (2019).
    https://arxiv.org/abs/1906.12043
    """

    overlap: ClassVar[bool] = True

    def init(self, clients: Clients, server: Server) -> None:
        clients.state["start"] = clients.x.clone()

    def send(self, clients: Clients, server: Server) -> Message:
        progress = clients.x - clients.state["start"]
        clients.x.copy_(server.x).add_(progress)
        clients.state["start"].copy_(clients.x)
        return {"delta": progress}
