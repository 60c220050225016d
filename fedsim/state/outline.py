"""What hooks can know of the model without any data."""

from fnmatch import fnmatchcase
from functools import cache

import torch
from torch import Tensor

from fedsim.errors import require
from fedsim.local import LocalData
from fedsim.state.layout import Layout

OUTSIDE_STEPS = "exists only during a step, in `loss` and `correct`"


class Outline(LocalData):
    """Answers `clients.statistics` and `clients.columns` for some clients' rows."""

    def __init__(self, layout: Layout, buffers: Tensor, reason: str) -> None:
        super().__init__(reason)
        self._layout = layout
        self._buffers = buffers

    def statistics(self) -> Tensor:
        return self._buffers[:, : self._layout.shared["buffers"]]

    def columns(self, pattern: str) -> Tensor:
        return _columns(self._layout, pattern)


@cache
def _columns(layout: Layout, pattern: str) -> Tensor:
    """Made once, so that a CUDA graph can read it."""
    slots = [slot for slot in layout.slots["weights"] if any(fnmatchcase(n, pattern) for n in slot.names)]
    example = layout.slots["weights"][-1].names[0]
    require(slots, f"clients.columns: none of the model's weights, such as {example}, fits {pattern!r}")
    mask = torch.zeros(layout.size["weights"], dtype=torch.bool, device=layout.device)
    for slot in slots:
        mask[slot.span] = True
    return mask[: layout.shared["weights"]]
