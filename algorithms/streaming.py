from dataclasses import dataclass
from typing import ClassVar

from fedsim.algorithms.diloco import DiLoCo
from fedsim.orders import Order, Streaming


@dataclass(frozen=True)
class StreamingDiLoCo(DiLoCo):
    """Streaming DiLoCo: DiLoCo on one fragment of the model at a time, exchanged behind the local steps.

        at the fragment's turn:  send x_i - z
        delay steps later:       DiLoCo's outer step on z;  x_i <- mix * x_i + (1 - mix) * z

    Douillard et al., "Streaming DiLoCo with overlapping communication" (2025).
    https://arxiv.org/abs/2501.18512
    """

    order: ClassVar[type[Order]] = Streaming
