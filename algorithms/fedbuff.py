from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithms.fedavg import FedAvg
from fedsim.orders import Buffered, Order


@dataclass(frozen=True)
class FedBuff(FedAvg):
    """FedBuff: clients never wait for each other, and the server steps after every B arrivals.

        x <- x + server_lr * (sum of w(t_i) * d_i) / B

    d_i is measured from the model that client i downloaded, t_i steps of the server ago.
    Nguyen et al., "Federated learning with buffered asynchronous aggregation" (2022).
    https://arxiv.org/abs/2106.06639
    """

    family: ClassVar[str] = "Asynchronous"
    order: ClassVar[type[Order]] = Buffered
