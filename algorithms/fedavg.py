from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Algorithm, Defaults, Message, Server, bounded


@dataclass(frozen=True)
class FedAvg(Algorithm):
    """FedAvg: weight clients by their samples, and start each round with a fresh local optimizer.

        x <- x + server_lr * D        (D is the weighted mean of x_i - x)

    McMahan et al., "Communication-efficient learning of deep networks from decentralized data" (2017).
    https://arxiv.org/abs/1602.05629
    """

    family: ClassVar[str] = "Federated averaging"
    defaults: ClassVar[Defaults] = {"weighting": "samples", "keep_momentum": False, "topology": "server"}

    server_lr: float = bounded(1.0, above=0)
    """The rate of the server's step."""

    def update(self, server: Server, mean: Message) -> None:
        server.x.add_(mean["delta"], alpha=self.server_lr)
