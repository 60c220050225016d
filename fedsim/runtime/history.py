"""What a run has done so far, apart from its tensors. Every worker keeps the same one."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class History:
    """Plain numbers only, since it is part of a checkpoint."""

    round: int = 0
    """Rounds finished."""
    samples: int = 0
    drift: float = 0.0
    loss: int = 0
    """In fixed point, since the last row; `right` likewise."""
    right: int = 0
    compute_s: float = 0.0
    comm_s: float = 0.0
    wall_s: float = 0.0
    averaged: int = 0
    """Models in the running average."""
    rows: list[dict[str, Any]] = field(default_factory=list)

    @property
    def logged(self) -> dict[str, Any]:
        """The last row."""
        return self.rows[-1] if self.rows else {"round": 0, "samples": 0}
