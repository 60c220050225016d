from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithm import Clients, Server, bounded
from fedsim.algorithms._own_model import OwnModel

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class APFL(OwnModel):
    """APFL: each client uses a mix of a model v of its own and FedAvg's.

        m = a * v + (1 - a) * x_i;  v <- v - lr * a * g(m)
        with --adaptive:  a <- a - lr * <v - x_i, g(m)>, held between 0 and 1

    Deng, Kamani and Mahdavi, "Adaptive personalized federated learning" (2020).
    https://arxiv.org/abs/2003.13461
    """

    needs_sgd: ClassVar[bool] = True

    alpha: float = bounded(0.5, at_least=0, at_most=1)
    """The own model's part a of the mix."""
    adaptive: bool = False
    """Let each client learn its a."""

    def init(self, clients: Clients, server: Server) -> None:
        super().init(clients, server)
        clients.state["a"] = clients.x.new_full((1, 1), self.alpha)

    def correct(self, clients: Clients, server: Server) -> None:
        v = clients.state["v"]
        a = clients.state["a"]
        grad = clients.batch.gradient(clients.x.lerp(v, a), clients.state["statistics"])
        if self.adaptive:
            slope = (v - clients.x).mul_(grad).sum(1, keepdim=True)
            clients.state["a"] = (a - clients.lr * slope).clamp(0, 1)
        v.addcmul_(grad, clients.lr * a, value=-1)

    def local_model(self, clients: Clients, server: Server) -> tuple[Tensor, Tensor]:
        v, statistics = super().local_model(clients, server)
        return clients.x.lerp(v, clients.state["a"]), statistics
