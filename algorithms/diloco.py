from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Algorithm, Clients, Defaults, Message, Server
from fedsim.errors import require


@dataclass(frozen=True)
class DiLoCo(Algorithm):
    """DiLoCo: local AdamW with kept state, and Nesterov momentum on the mean change D.

        u <- outer_momentum * u + D;  z <- z + outer_lr * (D + outer_momentum * u)

    Douillard et al., "DiLoCo: distributed low-communication training of language models" (2023).
    """

    defaults: ClassVar[Defaults] = {"optimizer": "adamw", "lr": 1e-3}

    outer_lr: float = 0.7
    """The rate of the outer step."""
    outer_momentum: float = 0.9
    """The Nesterov momentum of the outer step."""

    def validate(self, clients: int) -> None:
        require(self.outer_lr > 0, "--outer-lr must be above 0")
        require(0 <= self.outer_momentum < 1, "--outer-momentum must be at least 0 and below 1")

    def init(self, clients: Clients, server: Server) -> None:
        server.state["u"] = server.zeros()

    def update(self, server: Server, mean: Message) -> None:
        u = server.state["u"].mul_(self.outer_momentum).add_(mean["delta"])
        server.x += self.outer_lr * (mean["delta"] + self.outer_momentum * u)
