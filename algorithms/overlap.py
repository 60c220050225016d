from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Clients, Defaults, Message, Server
from fedsim.algorithms.localsgd import LocalSGD
from fedsim.errors import require


@dataclass(frozen=True)
class Overlap(LocalSGD):
    """Overlap-Local-SGD: pull towards an anchor that is averaged behind the next local steps.

        x_i <- (1 - alpha) * x_i + alpha * z
        u <- gmf * u + (z - mean x_i) / lr;  z <- z - lr * u        (used at the next average)

    Wang, Liang and Joshi, "Overlap Local-SGD" (2020).
    """

    overlap: ClassVar[bool] = True
    # The pull undoes part of each round's progress, which a higher rate and the paper's tau make up for.
    defaults: ClassVar[Defaults] = {"tau": 2, "lr": 0.15}

    alpha: float = 0.6
    """How far each client is pulled back to the anchor."""
    gmf: float = 0.7
    """The anchor's momentum factor."""

    def validate(self, clients: int) -> None:
        super().validate(clients)
        require(
            0 < self.alpha < 1,
            f"--alpha must lie strictly between 0 (clients never mix) and 1 (all progress is thrown "
            f"away), not {self.alpha}",
        )

    def send(self, clients: Clients, server: Server) -> Message:
        clients.x.lerp_(server.x, self.alpha)
        return {"delta": clients.x - server.x}
