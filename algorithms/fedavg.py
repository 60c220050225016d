from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Algorithm, Defaults, Message, Server
from fedsim.errors import require


@dataclass(frozen=True)
class FedAvg(Algorithm):
    """FedAvg: weight clients by their samples, and start each round with a fresh local optimizer.

        x <- x + server_lr * D        (D is the weighted mean of x_i - x)

    McMahan et al., "Communication-efficient learning of deep networks from decentralized data" (2017).
    """

    defaults: ClassVar[Defaults] = {"weighting": "samples", "keep_momentum": False, "topology": "server"}

    server_lr: float = 1.0
    """The rate of the server's step."""

    def validate(self, clients: int) -> None:
        require(self.server_lr > 0, f"--server-lr must be above 0, not {self.server_lr}")

    def update(self, server: Server, mean: Message) -> None:
        server.x.add_(mean["delta"], alpha=self.server_lr)
