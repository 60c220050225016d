from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithm import Clients, Server, bounded
from fedsim.algorithms.fedavg import FedAvg

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class FedNTD(FedAvg):
    """FedNTD: keep what the global model says about the classes that are not a sample's own.

        loss <- loss + beta * T^2 * KL(p_global || p)        (p is softmax(s / T) without the true class)

    Lee et al., "Preservation of the global knowledge by not-true distillation in federated learning" (2022).
    https://arxiv.org/abs/2106.03097
    """

    family: ClassVar[str] = "Local objectives"
    needs_classes: ClassVar[bool] = True

    beta: float = bounded(1.0, at_least=0)
    """The weight of the distillation term."""
    temperature: float = bounded(1.0, above=0)
    """T, which the logits are divided by."""

    def loss(self, clients: Clients, server: Server) -> Tensor:
        import torch

        own = clients.batch.forward()
        received = clients.batch.forward(server.x)
        true = clients.batch.data["y"][..., None]
        not_true = (true + torch.arange(1, clients.classes, device=true.device)) % clients.classes
        log_p, log_global = (
            (each.output.gather(2, not_true) / self.temperature).log_softmax(2) for each in (own, received)
        )
        divergence = (log_global.exp() * (log_global - log_p)).sum(2)
        return own.loss + self.beta * self.temperature**2 * divergence
