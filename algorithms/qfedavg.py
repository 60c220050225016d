from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Algorithm, Clients, Defaults, Message, Server, bounded


@dataclass(frozen=True)
class QFedAvg(Algorithm):
    """q-FedAvg: clients that the global model serves badly count for more.

        x <- x + sum(F_i^q * d_i) / sum(F_i^q + q * F_i^(q - 1) * |d_i|^2 / lr_i)

    F_i is the loss of x on all of the client's training data, and d_i = x_i - x.
    lr_i is the client's reach over its steps. For the paper's plain SGD, that is its mean rate.
    Li et al., "Fair resource allocation in federated learning" (2020).
    https://arxiv.org/abs/1905.10497
    """

    family: ClassVar[str] = "Server rules"
    defaults: ClassVar[Defaults] = {"weighting": "uniform", "keep_momentum": False, "topology": "server"}
    needs_reach: ClassVar[bool] = True

    q: float = bounded(0.1, at_least=0)
    """The weight of fairness; 0 is FedAvg with equal weights."""

    def init(self, clients: Clients, server: Server) -> None:
        clients.state["loss"] = clients.x.new_ones(1, 1)

    def receive(self, clients: Clients, server: Server) -> None:
        clients.state["loss"] = clients.full_loss(clients.x) + 1e-10

    def send(self, clients: Clients, server: Server) -> Message:
        delta = clients.x - server.x
        loss = clients.state["loss"]
        weight = loss**self.q
        # Momentum lengthens d_i. Against the bare rate, that would pass for curvature and cut the step.
        rate = clients.reach / clients.steps
        curvature = self.q * weight / loss * delta.norm(dim=1, keepdim=True).square() / rate
        return {"delta": delta.mul_(weight), "weight": weight, "curvature": curvature}

    def update(self, server: Server, mean: Message) -> None:
        server.x += mean["delta"] / (mean["weight"] + mean["curvature"])
