from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Clients, Message, Server, bounded
from fedsim.algorithms.localsgd import LocalSGD


@dataclass(frozen=True)
class Overlap(LocalSGD):
    """Overlap-Local-SGD: pull towards an anchor that is averaged behind the next local steps.

        x_i <- (1 - alpha) * x_i + alpha * z
        u <- gmf * u + (z - mean x_i) / lr;  z <- z - lr * u        (used at the next average)

    Wang, Liang and Joshi, "Overlap Local-SGD" (2020).
    https://arxiv.org/abs/2002.09539
    """

    overlap: ClassVar[bool] = True

    alpha: float = bounded(0.6, above=0, below=1)
    """How far each client is pulled to the anchor (at 0 clients never mix, and at 1 all progress is lost)."""
    gmf: float = 0.7
    """The anchor's momentum factor."""

    def send(self, clients: Clients, server: Server) -> Message:
        clients.x.lerp_(server.x, self.alpha)
        return {"delta": clients.x - server.x}
