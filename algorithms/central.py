from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithm import Algorithm


@dataclass(frozen=True)
class Central(Algorithm):
    """No federation: one model trains on all the clients' data, pooled.

    It sees as many samples in each round as the clients would together, in batches of --batch-size.
    """

    family: ClassVar[str] = "Baselines"
    pools_data: ClassVar[bool] = True
