from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Clients, Message, Server
from fedsim.algorithms.fedavg import FedAvg


@dataclass(frozen=True)
class FedNova(FedAvg):
    """FedNova: normalise each update, so that clients with more steps do not pull harder.

        x <- x + server_lr * mean(reach_i) * mean((x_i - x) / reach_i)

    It differs from FedAvg only where steps differ, as under --local-epochs.
    Wang et al., "Tackling the objective inconsistency problem in heterogeneous federated
    optimization" (2020).
    https://arxiv.org/abs/2007.07481
    """

    needs_reach: ClassVar[bool] = True

    def send(self, clients: Clients, server: Server) -> Message:
        return {"direction": (clients.x - server.x) / clients.reach, "reach": clients.reach}

    def update(self, server: Server, mean: Message) -> None:
        server.x += self.server_lr * mean["reach"] * mean["direction"]
