from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Algorithm
from fedsim.orders import Gossip, Order


@dataclass(frozen=True)
class DPSGD(Algorithm):
    """D-PSGD: after its local steps, each client averages its model with its neighbours'.

        x_i <- sum over j of W_ij * x_j        (W is the graph's mixing matrix)

    Lian et al., "Can decentralized algorithms outperform centralized algorithms?" (2017).
    https://arxiv.org/abs/1705.09056
    """

    family: ClassVar[str] = "Decentralised"
    order: ClassVar[type[Order]] = Gossip
