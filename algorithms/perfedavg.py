from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithm import Clients, Server, bounded
from fedsim.algorithms.fedavg import FedAvg

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class PerFedAvg(FedAvg):
    """Per-FedAvg, to first order: learn a model that is good after one step on a client's data.

        g <- g_2(x_i - alpha * g_1(x_i))        (two independent batches)

    A client is scored after such a step on its training data.
    Fallah, Mokhtari and Ozdaglar, "Personalized federated learning: a meta-learning approach" (2020).
    https://arxiv.org/abs/2002.07948
    """

    family: ClassVar[str] = "Personalised"

    alpha: float = bounded(0.005, at_least=0)
    """The rate of the adapting step."""

    def correct(self, clients: Clients, server: Server) -> None:
        clients.second_batch.look_along(-self.alpha)

    def local_model(self, clients: Clients, server: Server) -> Tensor:
        return clients.x - self.alpha * clients.full_gradient(clients.x)
