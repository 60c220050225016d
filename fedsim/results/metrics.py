"""Reading a metrics file: fedsim's own, one that a spreadsheet saved, or an Overlap-Local-SGD log."""

import csv
import math
import re
from pathlib import Path

import numpy as np

from fedsim.errors import BadInput, require
from fedsim.names import fold
from fedsim.results.folder import COLUMNS, EXTRAS

Metrics = dict[str, np.ndarray]
"""A float column under each name; an empty cell is NaN."""

_OWN = {fold(name): name for name in COLUMNS + EXTRAS}
_AUTHORS = {name: name for name in ("epoch", "itr", "avg:loss", "avg:prec@1", "val")}
_BLANKS = {"", "-", "na", "n/a", "#n/a", "null", "none"}
_GROUPED = re.compile(r"[1-9]\d{0,2}([., '\xa0\u202f])\d{3}(\1\d{3})*")


class NotMetrics(BadInput):
    """The file is some other table."""


def read_metrics(path: Path) -> Metrics:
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
        rows = {start + 1 + reader.line_num: row for row in reader if "".join(row).strip()}
    except csv.Error as error:
        raise BadInput(f"cannot read {path} as CSV: {error}") from error
    # A last line that has no end and too few cells is still being written.
    if len(rows.get(len(lines), header)) < len(header):
        del rows[len(lines)]
    known = _OWN if "testacc" in header else _AUTHORS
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
    return _in_order(path, columns if known is _OWN else _from_authors(columns))


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            header = [
                fold("".join(cell.split())) for cell in next(csv.reader([line], delimiter=delimiter), [])
            ]
            if {"testacc", "round"} <= {*header} or {"testacc", "epoch"} <= {*header}:
                return index, delimiter, header
            if _AUTHORS.keys() <= {*header}:
                return index, delimiter, header
    raise NotMetrics(f"{path} has no header row that names test_acc, and round or epoch")


def _numbers(path: Path, lines: list[int], table: dict[str, tuple[str, ...]]) -> Metrics:
    try:
        return {name: np.array([float(cell or "nan") for cell in cells]) for name, cells in table.items()}
    except ValueError:
        pass
    columns = {}
    for name, cells in table.items():
        values = []
        for line, cell in zip(lines, cells, strict=True):
            try:
                values.append(_number(cell))
            except ValueError:
                raise BadInput(f"{path}, line {line}: {name} is {cell!r}; write a plain number") from None
        columns[name] = np.array(values)
    return columns


def _number(cell: str) -> float:
    cell = cell.strip().removesuffix("%")
    return math.nan if cell.lower() in _BLANKS else float(cell.replace(",", "."))


def _from_authors(log: Metrics) -> Metrics:
    """Their script numbers epochs from 0, and marks the row that closes each with `itr` -1."""
    closing = log["itr"] == -1
    return {
        "epoch": log["epoch"][closing] + 1,
        "train_loss": log["avg:loss"][closing],
        "train_acc": log["avg:prec@1"][closing],
        "test_acc": log["val"][closing],
    }


def _in_order(path: Path, columns: Metrics) -> Metrics:
    """Undo a spreadsheet's sorting: the last row must be the last round."""
    key = "round" if "round" in columns else "epoch"
    order = columns[key].argsort()
    columns = {name: values[order] for name, values in columns.items()}
    require(np.isfinite(columns[key]).all(), f"{path} has a row with no {key}; remove it")
    for twice in columns[key][1:][np.diff(columns[key]) == 0]:
        raise BadInput(f"{path} has {key} {twice:g} twice; keep one run in each file")
    return columns
