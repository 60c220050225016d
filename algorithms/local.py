from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedsim.algorithm import Algorithm, Defaults

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Local(Algorithm):
    """No exchange: each client trains alone, from the same first weights.

    The baseline to beat is its personal_acc. Its test_acc is that of the mean of the clients' models.
    """

    family: ClassVar[str] = "Baselines"
    defaults: ClassVar[Defaults] = {"weighting": "samples", "topology": "server"}

    def personal_layers(self, model: nn.Module) -> list[nn.Module]:
        return [model]
