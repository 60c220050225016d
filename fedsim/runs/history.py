"""What a run has done so far, apart from its tensors. Every worker keeps the same one."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

from fedsim.runs.metrics import CLIENT_FIGURES, PERSONAL_NAMES

SCORE_UNIT = 2**160
"""Every float32 is a whole number of these parts. So totals are exact, in any order and across a resume."""
_EARLIER_UNIT = 2**20
"""That of formats 1 and 2."""


@dataclass
class History:
    """Plain numbers only, since it is part of a checkpoint."""

    round: int = 0
    """Rounds finished."""
    samples: int = 0
    drift: float | None = 0.0
    scores: dict[str, float] = field(default_factory=dict)
    """The training loss and metrics since the last row, summed as whole numbers of 1 / `SCORE_UNIT`."""
    algorithm: dict[str, float] = field(default_factory=dict)
    """What the algorithm gave `server.log` in the latest round."""
    compute_s: float = 0.0
    comm_s: float = 0.0
    wall_s: float = 0.0
    rows: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def restore(cls, saved: dict[str, Any], has_personal: bool, lacks_test_ids: bool = False) -> Self:
        """`lacks_test_ids` says that the clients are the data's own, and that no test sample names one."""
        if "algorithm" in saved:
            return cls(**saved)
        if "scores" in saved:
            return cls(**_from_format_2(saved))
        return cls(**_from_format_1(saved, has_personal, lacks_test_ids))

    @property
    def logged(self) -> dict[str, Any]:
        """The last row."""
        return self.rows[-1] if self.rows else {"round": 0, "samples": 0}

    def add_scores(self, totals: dict[str, float]) -> None:
        for name, total in totals.items():
            self.scores[name] = self.scores.get(name, 0) + total

    def mean_scores(self) -> dict[str, float | None]:
        """Since the last row. They are None if every client dropped out."""
        totals = {name: total / SCORE_UNIT for name, total in self.scores.items()}
        return mean_scores(totals, self.samples - self.logged["samples"])

    def add_row(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        self.scores = {}


def mean_scores(totals: dict[str, float], samples: int) -> dict[str, float | None]:
    """Each total over its own `NAME/items` if it has any, such as tokens, and else over the samples."""
    counts = {name: totals.get(f"{name}/items", samples) for name in totals if not name.endswith("/items")}
    return {
        name: totals[name] / count if count and not math.isnan(totals[name]) else None
        for name, count in counts.items()
    }


def _from_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    scores = {name: total * (SCORE_UNIT // _EARLIER_UNIT) for name, total in saved["scores"].items()}
    return saved | {"scores": scores}


def _from_format_1(saved: dict[str, Any], has_personal: bool, lacks_test_ids: bool) -> dict[str, Any]:
    history = {key: value for key, value in saved.items() if key not in ("loss", "right", "averaged")}
    history["scores"] = {
        "loss": saved["loss"] * (SCORE_UNIT // _EARLIER_UNIT),
        "acc": 100 * SCORE_UNIT * saved["right"],
    }
    if has_personal:
        history["rows"] = [_name_personal_figures(row) for row in saved["rows"]]
    if lacks_test_ids:
        # Format 1 estimated these from each client's mix of classes, which says nothing of natural clients.
        history["rows"] = [
            {name: value for name, value in row.items() if name not in CLIENT_FIGURES}
            for row in history["rows"]
        ]
    return history


def _name_personal_figures(row: dict[str, Any]) -> dict[str, Any]:
    """Format 1 logged the figures of clients' own models under the global model's names."""
    moved = {new: row[old] for old, new in PERSONAL_NAMES.items() if old in row}
    return row | {old: None for old in PERSONAL_NAMES if old in row} | moved
