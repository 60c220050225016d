"""Reading a metrics file: fedsim's own, one that a spreadsheet saved, or an Overlap-Local-SGD log."""

import math
import re
from pathlib import Path

import numpy as np

from fedsim.errors import BadInput, require
from fedsim.runs.log import COLUMNS, EXTRAS
from fedsim.runs.scores import Score
from fedsim.util.names import normalise_name

Metrics = dict[str, np.ndarray]
"""A float column under each name; an empty cell is NaN."""

PERSONAL_NAMES = {
    "test_loss": "personal_loss",
    "test_acc": "personal_acc",
    "val_loss": "personal_val_loss",
    "val_acc": "personal_val_acc",
}
"""Each score of the global model in format 1, and the column for that score of the clients' own models."""
CLIENT_FIGURES = ("client_acc", "client_acc_worst")

_OWN = {normalise_name(name): name for name in COLUMNS + EXTRAS}
_AUTHORS = {"epoch", "itr", "bt(s)", "avg:loss", "avg:prec@1", "val"}


class NotMetrics(BadInput):
    """The file is some other table."""


def read_metrics(path: Path, growing: bool = False, percent: bool = True) -> Metrics:
    """The columns of numbers, in order of round.

    `growing` says that its run has not finished, and `percent` that a `test_acc` runs from 0 to 100.
    """
    # Workers import this module, and need no pyarrow.
    from fedsim.util.numbers import read_numbers
    from fedsim.util.sheets import NoHeader, read_sheet

    try:
        text = path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    if growing:
        # A last line that has no end may be half written.
        text = text[: text.rfind("\n") + 1] or ",".join(COLUMNS)
    try:
        sheet = read_sheet(path, text.encode(), lambda header: _is_own(header) or _is_authors(header))
    except NoHeader:
        raise NotMetrics(
            f"{path} has no header row that names round or epoch, and a score such as test_acc or loss"
        ) from None

    is_authors = _is_authors(sheet.header)
    names = [heading.lower() if is_authors else _column_name(heading) for heading in sheet.header]
    columns = {}
    for index, (values, is_text) in read_numbers(sheet, range(len(names))).items():
        name = names[index]
        is_needed = name in _AUTHORS if is_authors else name in (*_OWN.values(), "loss")
        is_note = is_text.any() and (np.isnan(values).all() or not Score.of(name).scope)
        if not is_needed and (is_authors or is_note or not name):
            continue
        require(name not in columns, f"{path} has two columns named {name}; remove one")
        if is_text.any():
            row = int(is_text.argmax())
            cell = sheet.columns[index][row].as_py()
            raise BadInput(f"{sheet.place(row)}: {name} is {cell!r}; write a plain number, such as 1234.5")
        columns[name] = values
    metrics = _in_order(path, _from_authors(columns) if is_authors else columns)
    if percent and "test_acc" in metrics:
        _require_percent(path, metrics["test_acc"])
    return metrics


def _column_name(heading: str) -> str:
    """`Test AUC` is test_auc, but a metric of the user's own, such as test_mAP, keeps its letters."""
    name = re.sub(r"[ -]+", "_", heading)
    if normalise_name(name) in _OWN:
        return _OWN[normalise_name(name)]
    lowered = name.lower()
    return lowered if lowered == "loss" or Score.of(name).scope != Score.of(lowered).scope else name


def _is_own(header: list[str]) -> bool:
    names = {_column_name(heading) for heading in header}
    is_scored = any(name == "loss" or name.startswith(("train_", "test_", "val_")) for name in names)
    return is_scored and bool(names & {"round", "epoch"})


def _is_authors(header: list[str]) -> bool:
    return {heading.lower() for heading in header} >= _AUTHORS


def _from_authors(log: Metrics) -> Metrics:
    """Epochs count from 0. Each ends with its training figures, and then a row whose `itr` is -1."""
    closing = log["itr"] == -1
    latest = {epoch: row for row, epoch in enumerate(log["epoch"]) if not closing[row]}
    before = [latest.get(epoch, -1) for epoch in log["epoch"][closing]]
    return {
        "epoch": log["epoch"][closing] + 1,
        "train_loss": np.append(log["avg:loss"], math.nan)[before],
        "train_acc": np.append(log["avg:prec@1"], math.nan)[before],
        "test_acc": log["val"][closing],
        "wall_s": np.where(log["bt(s)"] < 0, math.nan, log["bt(s)"])[closing],
    }


def _in_order(path: Path, columns: Metrics) -> Metrics:
    """Undo a spreadsheet's sorting: the last row must be the last round."""
    key = "round" if "round" in columns else "epoch"
    order = columns[key].argsort()
    columns = {name: values[order] for name, values in columns.items()}
    require(np.isfinite(columns[key]).all(), f"{path} has a row with no {key}; remove it")
    repeated = columns[key][1:][np.diff(columns[key]) == 0]
    if len(repeated):
        raise BadInput(f"{path} has {key} {repeated[0]:g} twice; keep one run in each file")
    return columns


def _require_percent(path: Path, accuracy: np.ndarray) -> None:
    impossible = accuracy[(accuracy < 0) | (accuracy > 100)]
    if len(impossible):
        raise BadInput(
            f"{path} has the test accuracy {impossible[0]:g}, which is no percentage; check its decimal marks"
        )
