from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Clients, Defaults, Server, bounded
from fedsim.algorithms._own_model import OwnModel


@dataclass(frozen=True)
class PFedMe(OwnModel):
    """pFedMe: each client's model v solves a small problem near x_i, and x_i moves towards v.

        `inner` times on each batch:  v <- v - personal_lr * (g(v) + lam * (v - x_i))
        g <- lam * (x_i - v)

    Each round starts v at the global model.
    Dinh, Tran and Nguyen, "Personalized federated learning with Moreau envelopes" (2020).
    https://arxiv.org/abs/2006.08848
    """

    defaults: ClassVar[Defaults] = {"momentum": 0.0, "lr": 0.1}

    lam: float = bounded(15.0, at_least=0)
    """How strongly v and x_i are drawn to each other."""
    inner: int = bounded(5, at_least=1)
    """The steps that v takes on each batch."""
    personal_lr: float = bounded(0.01, above=0)
    """Their rate."""

    def receive(self, clients: Clients, server: Server) -> None:
        clients.state["is_new"].fill_(True)
        super().receive(clients, server)

    def correct(self, clients: Clients, server: Server) -> None:
        v = clients.state["v"]
        for step in range(self.inner):
            # A batch counts once in v's statistics.
            statistics = clients.state["statistics"] if step == 0 else None
            clients.batch.descend(v, self.personal_lr, statistics, towards=clients.x, pull=self.lam)
        clients.grad.copy_(clients.x).sub_(v).mul_(self.lam)
