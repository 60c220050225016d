from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Algorithm, Clients, Message, Server
from fedsim.errors import require


@dataclass(frozen=True)
class EASGD(Algorithm):
    """Elastic averaging: clients and a centre pull on each other.

        e_i = alpha * (x_i - z);  x_i <- x_i - e_i;  z <- z + sum e_i

    Zhang, Choromanska and LeCun, "Deep learning with elastic averaging SGD" (2015).
    https://arxiv.org/abs/1412.6651
    """

    overlap: ClassVar[bool] = True
    needs_mean: ClassVar[bool] = True

    alpha: float | None = None
    """The strength of the pull; 0.9 / clients if not given."""

    def validate(self, clients: int) -> None:
        limit = 2 / (clients + 1)
        require(
            self.alpha is None or 0 < self.alpha < limit,
            f"easgd with {clients} clients is stable only for --alpha between 0 and {limit:.4g}, "
            f"not {self.alpha}",
        )

    def send(self, clients: Clients, server: Server) -> Message:
        alpha = 0.9 / server.clients if self.alpha is None else self.alpha
        pull = (clients.x - server.x).mul_(alpha)
        clients.x -= pull
        return {"pull": pull}

    def update(self, server: Server, mean: Message) -> None:
        server.x += server.clients * mean["pull"]
