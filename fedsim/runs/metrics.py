"""Reading a metrics file: fedsim's own, one that a spreadsheet saved, or an Overlap-Local-SGD log."""

import csv
import math
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from fedsim.errors import BadInput, require
from fedsim.runs.log import COLUMNS, EXTRAS
from fedsim.util.names import normalise_name

Metrics = dict[str, np.ndarray]
"""A float column under each name; an empty cell is NaN."""

PERSONAL_NAMES = {
    "test_loss": "personal_loss",
    "test_acc": "personal_acc",
    "val_loss": "personal_val_loss",
    "val_acc": "personal_val_acc",
}
"""Each score of the global model, and the column that has the same score of the clients' own models."""
CLIENT_FIGURES = ("client_acc", "client_acc_worst")

_OWN = {normalise_name(name): name for name in COLUMNS + EXTRAS}
_AUTHORS = {name: name for name in ("epoch", "itr", "bt(s)", "avg:loss", "avg:prec@1", "val")}
_BLANKS = {"", "-", "na", "n/a", "#n/a", "null", "none"}
# For each decimal mark, the start of a number whose thousands are set apart by some other mark.
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}'’\s]\d{{3}})+(?=\{mark}|$)")
    for mark, other in (".,", ",.")
}


class NotMetrics(BadInput):
    """The file is some other table."""


def read_metrics(path: Path, growing: bool = False) -> Metrics:
    """The columns that fedsim knows, in order of round. `growing` says that its run has not finished."""
    try:
        # Only titles and notes can hold anything but ASCII.
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    require("\0" not in text[:1000], f"{path} is not UTF-8 text; save it as CSV in UTF-8")
    lines = text.split("\n")
    try:
        start, delimiter, header = _find_header(path, lines)
        reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
        rows = dict((start + 1 + reader.line_num, row) for row in reader if "".join(row).strip())
    except csv.Error as error:
        raise BadInput(f"cannot read {path} as CSV: {error}") from error
    # A last line that has no end may be half written.
    if len(lines) in rows and (growing or len(rows[len(lines)]) < len(header)):
        del rows[len(lines)]
    is_own = not _AUTHORS.keys() <= {*header}
    typed = next(csv.reader([lines[start]], delimiter=delimiter))
    further = {name: cell for name, cell in zip(header, typed, strict=True) if "wall_s" in typed}
    known = further | _OWN if is_own else _AUTHORS
    for name in known:
        require(header.count(name) < 2, f"{path} has two columns named {known[name]}; remove one")
    for line, row in rows.items():
        if len(row) != len(header):
            require(
                not "".join(row[len(header) :]).strip(),
                f"{path}, line {line}: {len(row)} cells under {len(header)} headings; "
                "with decimal commas, separate the cells by semicolons",
            )
            rows[line] = (row + [""] * len(header))[: len(header)]
    cells = list(zip(*rows.values(), strict=True)) or [()] * len(header)
    table = {known[name]: cells[index] for index, name in enumerate(header) if name in known}
    columns = _numbers(path, list(rows), table)
    return _in_order(path, columns if is_own else _from_authors(columns))


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter), [])
            header = [normalise_name("".join(cell.split())) for cell in cells]
            if {"testacc", "testloss"} & {*header} and {"round", "epoch"} & {*header}:
                return index, delimiter, header
            if _AUTHORS.keys() <= {*header}:
                return index, delimiter, header
    raise NotMetrics(f"{path} has no header row that names test_acc, and round or epoch")


def _numbers(path: Path, lines: list[int], table: dict[str, tuple[str, ...]]) -> Metrics:
    """Read the whole file with one decimal mark: 1,234 alone could mean either."""
    with suppress(ValueError):
        return {name: np.array([float(cell or "nan") for cell in cells]) for name, cells in table.items()}
    cells = [(line, name, cell) for name in table for line, cell in zip(lines, table[name], strict=True)]
    point = [_number(cell, ".") for _, _, cell in cells]
    comma = [_number(cell, ",") for _, _, cell in cells]
    values = min(point, comma, key=lambda reading: reading.count(None))
    if None in values:
        line, name, cell = cells[values.index(None)]
        raise BadInput(f"{path}, line {line}: {name} is {cell!r}; write a plain number, such as 1234.5")
    if None not in point + comma:
        for (line, name, cell), first, second in zip(cells, point, comma, strict=True):
            require(
                str(first) == str(second),
                f"{path}, line {line}: {name} {cell} could be {first} or {second}; remove thousands marks",
            )
    return dict(zip(table, np.array(values).reshape(len(table), -1), strict=True))


def _number(cell: str, mark: str) -> float | None:
    cell = cell.strip().removesuffix("%").strip().removeprefix("'").replace("−", "-")
    if cell.lower() in _BLANKS:
        return math.nan
    whole = _GROUPED[mark].match(cell)
    if whole:
        cell = re.sub(r"[^\d-]", "", whole[0]) + cell[whole.end() :]
    try:
        return None if mark == "," and "." in cell else float(cell.replace(mark, "."))
    except ValueError:
        return None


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
    accuracy = columns.get("test_acc", np.empty(0))
    impossible = accuracy[(accuracy < 0) | (accuracy > 100)]
    if len(impossible):
        raise BadInput(
            f"{path} has the test accuracy {impossible[0]:g}, which is no percentage; check its decimal marks"
        )
    return columns
