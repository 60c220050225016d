"""Writing metrics.csv and the trace, as a run goes."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import IO, Any

from fedsim.network.clock import Round
from fedsim.runs import trace

COLUMNS = (
    *("round", "epoch", "samples", "lr", "train_loss", "train_acc", "test_loss", "test_acc", "drift"),
    *("bytes_up", "bytes_down", "compute_s", "comm_s", "wall_s", "sim_s"),
)
EXTRAS = (
    *("client_acc", "client_acc_worst", "val_loss", "val_acc", "swa_acc", "epsilon"),
    *("personal_loss", "personal_acc", "personal_val_loss", "personal_val_acc"),
)
"""These come first, in this order, in a run that has them. Any other column follows."""
_ACCURACIES = ("train_acc", "test_acc")

Row = Mapping[str, Any]


class Log:
    """The two files that grow during a run. They stay open, so they need no path."""

    def __init__(self, metrics: IO[bytes], trace: IO[bytes], rows: Sequence[Row]) -> None:
        self._metrics = metrics
        self._trace = trace
        self._rows = list(rows)
        self._columns = _columns(rows)

    def metrics(self, row: Row) -> None:
        # The trace goes first, so that a reader can re-time every row that it sees.
        self._trace.flush()
        self._rows.append(row)
        if len(self._rows) > 1 and row.keys() <= set(self._columns):
            self._metrics.write(csv_text([[row.get(key) for key in self._columns]]).encode())
        else:
            # The header changes.
            self.rewrite(self._rows)
        self._metrics.flush()

    def rewrite(self, rows: Sequence[Row]) -> None:
        """After a crash half way, a resume writes the rows again from its checkpoint."""
        self._rows = list(rows)
        self._columns = _columns(rows)
        self._metrics.truncate(0)
        self._metrics.write(metrics_text(rows).encode())
        self._metrics.flush()

    def round(self, round: Round) -> None:
        self._trace.write(trace.encode(round).encode())

    def contents(self) -> dict[str, bytes]:
        """Both files, even if they have been deleted."""
        self._trace.seek(0)
        return {"metrics.csv": metrics_text(self._rows).encode(), "rounds.csv": self._trace.read()}

    def sync(self) -> None:
        """Put both files on the disk. A checkpoint must not get there ahead of its trace."""
        for file in (self._trace, self._metrics):
            file.flush()
            os.fsync(file.fileno())

    def close(self) -> None:
        with ExitStack() as files:
            files.callback(self._metrics.close)
            files.callback(self._trace.close)


def _columns(rows: Sequence[Row]) -> list[str]:
    """The columns that every run has, then all others that any of these rows has."""
    if not rows:
        return list(COLUMNS)
    present = dict.fromkeys(key for row in rows for key in row)
    has_accuracy = any(key in present for key in _ACCURACIES)
    usual = [key for key in COLUMNS if has_accuracy or key not in _ACCURACIES]
    return list(dict.fromkeys([*usual, *(key for key in EXTRAS if key in present), *present]))


def metrics_text(rows: Sequence[Row]) -> str:
    columns = _columns(rows)
    return csv_text([columns, *([row.get(key) for key in columns] for row in rows)])


def csv_text(rows: Sequence[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
