from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedsim.algorithm import Clients, Server, bounded
from fedsim.algorithms.fedper import FedPer

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class FedRep(FedPer):
    """FedRep: each client first fits its own head to the body, and then trains the body alone.

    Collins et al., "Exploiting shared representations for personalized federated learning" (2021).
    https://arxiv.org/abs/2102.07078
    """

    head_epochs: int = bounded(1, at_least=0)
    """The head's passes in a round, before the body's --local-epochs. With --tau, each is tau steps."""

    @property
    def extra_local_epochs(self) -> int:
        return self.head_epochs

    def trains(self, clients: Clients, server: Server) -> tuple[Tensor | bool, Tensor | bool]:
        head = clients.step < clients.extra_steps
        return ~head, head
