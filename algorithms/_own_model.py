from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithm import Clients, Server
from fedsim.algorithms.fedavg import FedAvg

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class OwnModel(FedAvg):
    """FedAvg in which each client has a second model v, with running statistics of its own.

    v starts as the first model that the client receives. Until then, it is scored with the global one.
    """

    family: ClassVar[str] = "Personalised"

    def init(self, clients: Clients, server: Server) -> None:
        clients.state["v"] = clients.x
        clients.state["statistics"] = clients.statistics
        clients.state["is_new"] = clients.x.new_ones(1, 1).bool()

    def receive(self, clients: Clients, server: Server) -> None:
        is_new = clients.state["is_new"].to(clients.x.dtype)
        clients.state["v"].lerp_(clients.x, is_new)
        clients.state["statistics"].lerp_(clients.statistics, is_new)
        clients.state["is_new"].fill_(False)

    def local_model(self, clients: Clients, server: Server) -> tuple[Tensor, Tensor]:
        state = clients.state
        v = clients.x.where(state["is_new"], state["v"])
        return v, clients.statistics.where(state["is_new"], state["statistics"])
