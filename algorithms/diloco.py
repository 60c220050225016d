from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Algorithm, Clients, Defaults, Message, Server, bounded


@dataclass(frozen=True)
class DiLoCo(Algorithm):
    """DiLoCo: local AdamW with kept state, and Nesterov momentum on the mean change D.

        u <- outer_momentum * u + D;  z <- z + outer_lr * (D + outer_momentum * u)

    Douillard et al., "DiLoCo: distributed low-communication training of language models" (2023).
    https://arxiv.org/abs/2311.08105
    """

    defaults: ClassVar[Defaults] = {"optimizer": "adamw", "lr": 1e-3}

    outer_lr: float = bounded(0.7, above=0)
    """The rate of the outer step."""
    outer_momentum: float = bounded(0.9, at_least=0, below=1)
    """The Nesterov momentum of the outer step."""

    def init(self, clients: Clients, server: Server) -> None:
        server.state["u"] = server.zeros()

    def update(self, server: Server, mean: Message) -> None:
        u = server.state["u"].mul_(self.outer_momentum).add_(mean["delta"])
        server.x += self.outer_lr * (mean["delta"] + self.outer_momentum * u)
