from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithm import Algorithm, Clients, Defaults, Message, Server, bounded
from fedsim.algorithms.fedavg import FedAvg

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class FedExP(Algorithm):
    """FedExP: the more the clients disagree, the further the server steps.

        x <- x + max(1, mean |d_i|^2 / (2 * (|D|^2 + n * eps))) * D

    The iterates swing to and fro, so the mean of the last two is scored and saved.
    Jhunjhunwala, Wang and Joshi, "FedExP: speeding up federated averaging via extrapolation" (2023).
    https://arxiv.org/abs/2301.09604
    """

    family: ClassVar[str] = "Server rules"
    defaults: ClassVar[Defaults] = FedAvg.defaults

    eps: float = bounded(0.001, at_least=0)
    """Keeps the step finite where the clients' changes cancel."""

    def init(self, clients: Clients, server: Server) -> None:
        server.state["previous"] = server.x.clone()

    def send(self, clients: Clients, server: Server) -> Message:
        delta = clients.x - server.x
        return {"delta": delta, "square": delta.norm(dim=1, keepdim=True).square()}

    def update(self, server: Server, mean: Message) -> None:
        rate = mean["square"] / (2 * (mean["delta"].square().sum() + server.cohort * self.eps))
        server.state["previous"].copy_(server.x)
        server.x += rate.clamp(min=1) * mean["delta"]

    def global_model(self, server: Server) -> Tensor:
        return (server.x + server.state["previous"]) / 2
