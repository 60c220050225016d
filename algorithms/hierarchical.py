from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithms.fedavg import FedAvg
from fedsim.orders import Hierarchical, Order


@dataclass(frozen=True)
class HierarchicalFedAvg(FedAvg):
    """Hierarchical FedAvg: groups run FedAvg apart, and every few rounds a server averages the groups.

        z_g <- z_g + server_lr * D_g        (each round; D_g is the weighted mean of x_i - z_g in group g)
        z_g <- the weighted mean of all z_g        (every group_rounds rounds)

    Liu et al., "Client-edge-cloud hierarchical federated learning" (2020).
    https://arxiv.org/abs/1905.06641
    """

    family: ClassVar[str] = "Decentralised"
    order: ClassVar[type[Order]] = Hierarchical
