from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Algorithm, Defaults, Message, Server, bounded
from fedsim.orders import Mixing, Order


@dataclass(frozen=True)
class FedAsync(Algorithm):
    """FedAsync: the server mixes in each client's model as it arrives.

        x <- x + alpha * w(t) * (x_i - x)

    x_i was trained from the model of t arrivals ago.
    Xie, Koyejo and Gupta, "Asynchronous federated optimization" (2019).
    https://arxiv.org/abs/1903.03934
    """

    family: ClassVar[str] = "Asynchronous"
    order: ClassVar[type[Order]] = Mixing
    defaults: ClassVar[Defaults] = {"keep_momentum": False}

    alpha: float = bounded(0.6, above=0, at_most=1)
    """The share of a fresh model in the mix."""

    def update(self, server: Server, mean: Message) -> None:
        server.x.add_(mean["delta"], alpha=self.alpha)
