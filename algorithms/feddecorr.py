from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithm import Clients, Server, bounded
from fedsim.algorithms.fedavg import FedAvg

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class FedDecorr(FedAvg):
    """FedDecorr: penalise the correlation between features, which skewed data makes collapse.

        loss <- loss + beta * (mean square of the entries of Z'Z off its diagonal) / B

    Z is the input of the model's head, standardised over the batch's B samples.
    Shi et al., "Towards understanding and mitigating dimensional collapse in heterogeneous federated
    learning" (2023). https://arxiv.org/abs/2210.00226
    """

    family: ClassVar[str] = "Local objectives"

    beta: float = bounded(0.1, at_least=0)
    """The weight of the penalty, which also grows with the batch."""

    def loss(self, clients: Clients, server: Server) -> Tensor:
        own = clients.batch.forward()
        real = clients.batch.real[..., None]
        r = own.features.flatten(2) * real
        count = real.sum(1, keepdim=True).clamp(min=1)
        centred = (r - r.sum(1, keepdim=True) / count) * real
        variance = centred.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)
        z = centred * (variance + 1e-8).rsqrt()
        # ZZ' has the same sum of squares as Z'Z, and is much smaller.
        off_diagonal = (z @ z.mT).square().sum((1, 2)) - z.square().sum(1).square().sum(1)
        entries = max(r.shape[2] * (r.shape[2] - 1), 1)
        return own.loss + self.beta / entries * off_diagonal[:, None] / count[:, 0]
