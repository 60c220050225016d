from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Clients, Defaults, Message, Server
from fedsim.algorithms.fedavg import FedAvg


@dataclass(frozen=True)
class Scaffold(FedAvg):
    """SCAFFOLD: control variates cancel each client's drift.

        g <- g + c - c_i
        d_i = (x - x_i) / reach - c;  c_i <- c_i + d_i;  c <- c + (sum of d_i over the cohort) / N

    `reach` stands where the paper has K * lr, which would diverge under momentum.
    Karimireddy et al., "SCAFFOLD: stochastic controlled averaging for federated learning" (2020).
    https://arxiv.org/abs/1910.06378
    """

    defaults: ClassVar[Defaults] = {"weighting": "uniform"}
    needs_reach: ClassVar[bool] = True
    needs_mean: ClassVar[bool] = True

    def init(self, clients: Clients, server: Server) -> None:
        clients.state["c"] = clients.zeros()
        server.state["c"] = server.zeros()

    def correct(self, clients: Clients, server: Server) -> None:
        clients.grad += server.state["c"]
        clients.grad -= clients.state["c"]

    def send(self, clients: Clients, server: Server) -> Message:
        delta = clients.x - server.x
        control = -delta / clients.reach - server.state["c"]
        clients.state["c"] += control
        return {"delta": delta, "control": control}

    def update(self, server: Server, mean: Message) -> None:
        super().update(server, mean)
        server.state["c"] += server.fraction * mean["control"]
