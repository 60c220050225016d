from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithm import Clients, Defaults, Server
from fedsim.algorithms.fedper import FedPer

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class FedBABU(FedPer):
    """FedBABU: train and average the body under the head's first values, and fine-tune at the end.

    Oh, Kim and Yun, "FedBABU: towards enhanced representation for federated image classification" (2022).
    https://arxiv.org/abs/2106.06042
    """

    defaults: ClassVar[Defaults] = {"finetune": 10}

    def trains(self, clients: Clients, server: Server) -> tuple[Tensor | bool, Tensor | bool]:
        return True, False
