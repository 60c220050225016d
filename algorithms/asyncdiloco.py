from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Clients, Message, Server, bounded
from fedsim.algorithms.diloco import DiLoCo
from fedsim.orders import Asynchronous, Order


@dataclass(frozen=True)
class AsyncDiLoCo(DiLoCo):
    """Asynchronous DiLoCo: a step at each arrival, with Nesterov momentum that moves only at every B-th.

        at each arrival:     z <- z + outer_lr * (d_i / B + c * beta * u)
        but at every B-th:   u <- beta * u + (sum of the last B d_i) / B
                             z <- z + outer_lr * (d_i / B + (1 - c * B + c) * beta * u)

    beta is outer_momentum. Liu et al., "Asynchronous Local-SGD training for language modeling" (2024).
    https://arxiv.org/abs/2401.09135
    """

    family: ClassVar[str] = "Asynchronous"
    order: ClassVar[type[Order]] = Asynchronous

    # Messages are about a round old. With ten clients, DiLoCo's 0.9 then makes the model oscillate.
    outer_momentum: float = bounded(0.5, at_least=0, below=1)
    """The Nesterov momentum of the outer step."""
    staleness: str = "constant"
    buffer: int | None = bounded(None, above=0)
    """B, the arrivals between two moves of the momentum (default: --clients)."""
    c: float = bounded(0.0, at_least=0)
    """The part of the momentum that is applied at each arrival in between; at most 1 / B."""

    def validate(self, clients: int) -> None:
        if self.c * (self.buffer or clients) > 1:
            raise ValueError(f"--c must be at most 1 / {self.buffer or clients}, not {self.c}")

    def init(self, clients: Clients, server: Server) -> None:
        super().init(clients, server)
        server.state["sum"] = server.zeros()

    def update(self, server: Server, mean: Message) -> None:
        buffer = self.buffer or server.clients
        u = server.state["u"]
        server.state["sum"] += mean["delta"]
        share = self.c
        if (server.round + 1) % buffer == 0:
            u.mul_(self.outer_momentum).add_(server.state["sum"], alpha=1 / buffer)
            server.state["sum"].zero_()
            share = 1 - self.c * buffer + self.c
        server.x += self.outer_lr * (mean["delta"] / buffer + share * self.outer_momentum * u)
