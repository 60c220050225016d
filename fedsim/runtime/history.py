"""What a run has done so far, apart from its tensors. Every worker keeps the same one."""

from dataclasses import dataclass, field
from typing import Any

PERSONAL_NAMES = {
    "test_loss": "personal_loss",
    "test_acc": "personal_acc",
    "val_loss": "personal_val_loss",
    "val_acc": "personal_val_acc",
}
"""For each figure of the global model, the same figure of the clients' own models."""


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


def name_personal_figures(row: dict[str, Any]) -> dict[str, Any]:
    """Format 1 logged the figures of clients' own models under the global model's names."""
    if "personal_acc" in row:
        return row
    moved = {new: row[old] for old, new in PERSONAL_NAMES.items() if old in row}
    return row | {old: None for old in PERSONAL_NAMES if old in row} | moved
