from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Clients, Server, bounded
from fedsim.algorithms._own_model import OwnModel


@dataclass(frozen=True)
class Ditto(OwnModel):
    """Ditto: beside FedAvg, each client trains a model v of its own, which is drawn to the global one.

        v <- v - lr * (g(v) + lam * (v - x))        (on the same batches, with x as it was received)

    Li et al., "Ditto: fair and robust federated learning through personalization" (2021).
    https://arxiv.org/abs/2012.04221
    """

    needs_sgd: ClassVar[bool] = True

    lam: float = bounded(1.0, at_least=0)
    """How strongly v is drawn to the global model."""

    def correct(self, clients: Clients, server: Server) -> None:
        state = clients.state
        clients.batch.descend(state["v"], clients.lr, state["statistics"], towards=server.x, pull=self.lam)
