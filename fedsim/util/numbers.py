"""The numbers in a sheet's cells, with either decimal mark."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedsim.errors import BadInput
from fedsim.util.sheets import Sheet, to_numpy

_GAP = r"(?i)^(|[-–—.?]|na|n/a|#n/a|<na>|nan|null|none)$"
_DECORATION = r"^'|\s*[%$€£¥]\s*"
_SPACES = r"'’\s\x{a0}\x{202f}"
_THOUSANDS = {".": f"[,{_SPACES}]", ",": f"[.{_SPACES}]"}
"""For each decimal mark, what may set the thousands apart."""


class Numbers(NamedTuple):
    """One column, read as numbers."""

    values: np.ndarray
    """NaN for a gap, and for text."""
    is_text: np.ndarray
    """True for the cells that are neither a number nor a gap."""


def read_numbers(sheet: Sheet, indices: Iterable[int]) -> dict[int, Numbers]:
    """These columns, all with the decimal mark that reads more of their cells: 1,234 could mean either."""
    point = {index: parse(sheet.columns[index], ".") for index in indices}
    if sheet.delimiter != ";" and not any(_has_commas(sheet.columns[index]) for index in point):
        return point
    comma = {index: parse(sheet.columns[index], ",") for index in point}
    if _count_text(point) != _count_text(comma):
        return min(point, comma, key=_count_text)
    if any(_has_grouped_dollars(sheet.columns[index]) for index in point) and sheet.delimiter != ";":
        return point
    for index in point:
        first = point[index].values
        second = comma[index].values
        differs = (first != second) & ~np.isnan(first) & ~np.isnan(second)
        if differs.any():
            row = int(differs.argmax())
            raise BadInput(
                f"{sheet.place(row)}: {sheet.header[index]} {sheet.columns[index][row]} could be "
                f"{first[row]} or {second[row]}; save the file without thousands marks"
            )
    return point


def parse(cells: pa.ChunkedArray, mark: str) -> Numbers:
    if mark == ".":
        with suppress(pa.ArrowInvalid):
            plain = pc.replace_substring_regex(cells, "^$", "nan") if _has_empty(cells) else cells
            return Numbers(to_numpy(pc.cast(plain, pa.float64())), np.zeros(len(cells), bool))
    gaps = is_gap(cells)
    cells = pc.replace_substring(pc.replace_substring_regex(cells, _DECORATION, ""), "−", "-")
    whole = rf"\d+|[1-9]\d{{0,2}}({_THOUSANDS[mark]}\d{{3}})+"
    number = rf"(?i)^[+-]?((({whole})(\{mark}\d*)?|\{mark}\d+)(e[+-]?\d+)?|inf|infinity)$"
    is_number = pc.match_substring_regex(cells, number).to_numpy()
    plain = pc.replace_substring_regex(cells.filter(is_number), _THOUSANDS[mark], "")
    values = np.full(len(cells), np.nan)
    values[is_number] = to_numpy(pc.cast(pc.replace_substring(plain, mark, "."), pa.float64()))
    return Numbers(values, ~is_number & ~gaps)


def is_gap(cells: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Which cells hold what people and programs write for a missing value."""
    return pc.match_substring_regex(cells, _GAP).to_numpy(zero_copy_only=False)


def _has_empty(cells: pa.ChunkedArray) -> bool:
    return not to_numpy(pc.binary_length(cells)).all()


def _has_commas(cells: pa.ChunkedArray) -> bool:
    return bool(pc.any(pc.match_substring(cells, ",")).as_py())


def _has_grouped_dollars(cells: pa.ChunkedArray) -> bool:
    """Nobody who writes $455,000 or £1,250 means a decimal comma."""
    return bool(pc.any(pc.match_substring_regex(cells, r"^-?[$£]\s*\d{1,3},\d{3}$")).as_py())


def _count_text(columns: dict[int, Numbers]) -> int:
    return sum(int(column.is_text.sum()) for column in columns.values())
