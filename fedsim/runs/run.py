"""A run as Python sees it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim.runs import format1
from fedsim.runs.folder import RunFolder
from fedsim.runs.log import COLUMNS
from fedsim.runs.metrics import Metrics, read_metrics
from fedsim.runs.scores import Scoring

if TYPE_CHECKING:
    import pandas as pd


class Run:
    """A view of a run's folder. Each property reads its file anew, so it follows a run that is going."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()

    @property
    def _folder(self) -> RunFolder:
        # Checked on use: under torchrun every rank gets a `Run`, and only the first machine has the folder.
        folder = RunFolder(self.path)
        folder.require_run()
        return folder

    @property
    def config(self) -> dict[str, Any]:
        """Every resolved setting."""
        return self._folder.read_config()

    @property
    def info(self) -> dict[str, Any]:
        """What run.json holds."""
        return self._folder.read_info()

    @property
    def scoring(self) -> Scoring:
        """The task's goal, and which way each of its metrics is better."""
        return Scoring.from_info(self.info)

    @property
    def status(self) -> str:
        """running, done, diverged, failed, interrupted, or killed: gone without recording how."""
        status = self.info.get("status", "running")
        if status == "running" and not self._folder.is_held():
            # Read again, for it may have ended in good order in between.
            status = self.info.get("status", "running")
            return "killed" if status == "running" else status
        return status

    @property
    def metrics(self) -> pd.DataFrame:
        """A row per evaluation."""
        import pandas as pd

        table = pd.DataFrame(self.columns())
        counts = [key for key in ("round", "samples", "bytes_up", "bytes_down") if key in table]
        return table.astype({key: int for key in counts if (table[key] % 1 == 0).all()})

    def columns(self) -> Metrics:
        """The metrics as plain arrays."""
        path = self._folder.path / "metrics.csv"
        if not path.exists():
            return {key: np.empty(0) for key in COLUMNS}
        info = self.info
        metrics = read_metrics(
            path, growing=info.get("status") != "done", percent="acc" in Scoring.from_info(info).percent
        )
        if info["format"] == 1:
            return format1.corrected(metrics, self.path, self.config)
        return metrics

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        facts = [repr(str(self.path)), str(self.config.get("algo")), self.status]
        last = {name: values[-1] for name, values in self.columns().items() if len(values)}
        if "round" in last:
            facts.append(f"round {last['round']:.0f}")
        scoring = self.scoring
        for scope in ("test", "personal") if "personal_loss" in last else ("test",):
            column = f"{scope}_{scoring.goal}"
            if not np.isnan(last.get(column, np.nan)):
                facts.append(scoring.phrase(column, last[column]))
        return f"<Run {', '.join(facts)}>"
