from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedsim.algorithms.fedadam import FedAdam

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class FedYogi(FedAdam):
    """FedYogi: FedAdam whose second moment moves additively.

        v <- v - (1 - beta2) * D^2 * sign(v - D^2)

    Reddi et al., "Adaptive federated optimization" (2021).
    https://arxiv.org/abs/2003.00295
    """

    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        return v - (1 - self.beta2) * squared * (v - squared).sign()
