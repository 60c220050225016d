from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithm import Clients, Message, Server, bounded
from fedsim.algorithms.fedavg import FedAvg

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Moon(FedAvg):
    """MOON: keep features near the global model's, and away from those of the client's last model.

        loss <- loss + mu * softplus((cos(r, r_last) - cos(r, r_global)) / temperature)

    r is the input of the model's head. A client has no such term until it has trained once.
    Li et al., "Model-contrastive federated learning" (2021).
    https://arxiv.org/abs/2103.16257
    """

    family: ClassVar[str] = "Local objectives"

    mu: float = bounded(1.0, at_least=0)
    """The weight of the contrastive term."""
    temperature: float = bounded(0.5, above=0)
    """What the similarities are divided by."""

    def init(self, clients: Clients, server: Server) -> None:
        clients.state["last"] = clients.x
        clients.state["statistics"] = clients.statistics
        clients.state["has_trained"] = clients.x.new_zeros(1, 1)

    def loss(self, clients: Clients, server: Server) -> Tensor:
        from torch.nn import functional as F

        state = clients.state
        own = clients.batch.forward()
        last = clients.batch.forward(state["last"], state["statistics"])
        received = clients.batch.forward(server.x)
        r, r_last, r_global = (F.normalize(each.features.flatten(2), dim=2) for each in (own, last, received))
        gap = (r * (r_last - r_global)).sum(2)
        return own.loss + self.mu * state["has_trained"] * F.softplus(gap / self.temperature)

    def send(self, clients: Clients, server: Server) -> Message:
        clients.state["last"].copy_(clients.x)
        clients.state["statistics"].copy_(clients.statistics)
        clients.state["has_trained"].fill_(1)
        return super().send(clients, server)
