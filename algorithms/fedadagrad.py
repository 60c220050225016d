from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithms.fedadam import FedAdam

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class FedAdagrad(FedAdam):
    """FedAdagrad: Adagrad on the server.

        v <- v + D^2;  x <- x + server_lr * D / (sqrt(v) + eps)

    Reddi et al., "Adaptive federated optimization" (2021).
    https://arxiv.org/abs/2003.00295
    """

    server_lr: float = 0.03
    """The rate of the server's step."""
    beta1: float = 0.0
    """The decay of the first moment; the paper uses none."""
    # Nothing decays, so this is no flag here.
    beta2: ClassVar[float] = 0.0  # type: ignore[misc]

    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        return v + squared
