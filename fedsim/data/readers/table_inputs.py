"""Turning a table's columns into a model's inputs. Only training rows decide the categories."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedsim.data.readers.headings import names_dates, names_ids
from fedsim.data.readers.table_files import Table
from fedsim.errors import BadInput
from fedsim.util.numbers import Numbers, is_gap, parse

MOST_CATEGORIES = 100
FEW = 20
"""So few different values are categories, whatever they look like."""
MOSTLY = 0.9
"""The share of a column's cells that decides what it holds."""

_YEARS = (1000, 3000)
"""Spreadsheets count days from 1900, so the number of any likely date is beyond these."""
_MOST_YEARS = 100
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAYS = (
    r"\d{1,4}[-/.] ?\d\d?[-/.] ?\d{1,4}",
    rf"\d\d?\w*[-/. ]+{_MONTH}[-/., ]+\d{{2,4}}",
    rf"{_MONTH}[. ]+\d\d?\w*,? \d{{4}}",
)
_DATE = rf"(?i)^([a-z]+,? )?({'|'.join(_DAYS)})([T ,]+\d\d?:\d\d.*)?$"


@dataclass(frozen=True)
class Column:
    """One column, through the rows of the training file and then those of any test file."""

    name: str
    parts: list[tuple[Table, int]]
    values: np.ndarray
    is_text: np.ndarray

    @classmethod
    def join(cls, parts: list[tuple[Table, int]], numbers: Sequence[Numbers]) -> "Column":
        table, index = parts[0]
        if len(parts) == 1:
            return cls(table.header[index], parts, *numbers[0])
        values = np.concatenate([each.values for each in numbers])
        return cls(table.header[index], parts, values, np.concatenate([each.is_text for each in numbers]))

    def text(self) -> pa.ChunkedArray:
        chunks = [chunk for table, index in self.parts for chunk in table.text(index).chunks]
        return pa.chunked_array(chunks, pa.string())

    def refuse(self, bad: np.ndarray, advice: str) -> None:
        """Name the first of the `bad` rows, if there is one."""
        if not bad.any():
            return
        row = int(bad.argmax())
        count = f" ({bad.sum():,} rows are like this)" if bad.sum() > 1 else ""
        for table, index in self.parts:
            if row < len(table):
                cell = table.text(index)[row].as_py()
                found = repr(cell[:60]) if cell else "empty"
                raise BadInput(f"{table.place(row)}: {self.name} is {found}{count}; {advice}")
            row -= len(table)

    def share_of_numbers(self) -> float:
        """Among the cells that are no gaps."""
        numbers = int(np.count_nonzero(~np.isnan(self.values)))
        return numbers / max(1, numbers + int(self.is_text.sum()))

    def require_finite(self) -> None:
        self.refuse(np.abs(self.values) > np.finfo(np.float32).max, "write a finite number, below 1e38")


@dataclass(frozen=True)
class Number:
    """A measurement. If training rows have gaps, a second input is 1 for a gap."""

    name: str
    values: np.ndarray
    marks_gaps: bool

    @property
    def width(self) -> int:
        return 2 if self.marks_gaps else 1

    def inputs(self, rows: np.ndarray) -> np.ndarray:
        values = self.values[rows]
        return np.column_stack([values, np.isnan(values)] if self.marks_gaps else [values])

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "marks_gaps": self.marks_gaps}


@dataclass(frozen=True)
class Category:
    """An input for each level. All are 0 for any other value."""

    name: str
    codes: np.ndarray
    levels: list[str]

    @property
    def width(self) -> int:
        return len(self.levels)

    def inputs(self, rows: np.ndarray) -> np.ndarray:
        return self.codes[rows, None] == np.arange(self.width)

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "levels": self.levels}


@dataclass(frozen=True)
class LeftOut:
    """A column from which a model could only learn the rows by heart, or nothing."""

    name: str
    reason: str


def encode(column: Column, train: np.ndarray) -> Number | Category | LeftOut:
    """`train` has the training rows."""
    name = column.name
    is_named_id = names_ids(name)
    if column.is_text.any():
        return _from_text(column, train, is_named_id)
    values = column.values
    is_missing = np.isnan(values[train])
    if is_missing.all():
        return LeftOut(name, "empty")
    if is_named_id and not (values % 1 > 0).any():
        return _from_text(column, train, is_named_id)
    if _counts_rows(values[: len(column.parts[0][0])]):
        return LeftOut(name, "row numbers")
    if names_dates(name) and np.nanmedian(values[train]) > _YEARS[1]:
        return LeftOut(name, "dates")
    column.require_finite()
    return Number(name, values, marks_gaps=bool(is_missing.any()))


def encode_as(column: Column, described: Mapping[str, Any]) -> Number | Category:
    """In the way that `describe` has recorded for an earlier table."""
    if "levels" not in described:
        column.refuse(column.is_text, "the model takes a number here, or nothing")
        column.require_finite()
        return Number(column.name, column.values, described["marks_gaps"])
    levels = described["levels"]
    known, codes = _levels(column)
    places = pc.index_in(known, pa.array(levels)).fill_null(-1).to_numpy()[codes]
    # pandas reads 007 as 7, and may write 1 as 1.0.
    values = parse(pa.chunked_array([levels]), ".").values
    for place, value in enumerate(values):
        places[(places < 0) & (column.values == value)] = place
    if np.isnan(values).all() and not column.is_text.any():
        column.refuse(~np.isnan(column.values), f"the model takes words here, such as {levels[-1]!r}")
    return Category(column.name, places, levels)


def distinct_text(cells: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """The different cells in sorted order, and each cell's place among them."""
    known = pc.unique(cells).sort()
    return known, pc.index_in(cells, known).to_numpy()


def distinct_words(spellings: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """As `distinct_text`, but whatever the letter case, the spaces, the coding of accents or a full stop."""
    words = pc.utf8_lower(pc.utf8_normalize(spellings, "NFKC"))
    words = pc.replace_substring_regex(pc.replace_substring_regex(words, r"\s+", " "), r"(\pL)\.$", r"\1")
    return distinct_text(pa.chunked_array([words]))


def _levels(column: Column) -> tuple[pa.Array, np.ndarray]:
    spellings, codes = distinct_text(column.text())
    # "none" and "NA" may be answers, but all such marks make one level, as in a column of numbers.
    known, merged = distinct_words(pc.if_else(is_gap(spellings), "", spellings))
    return known, merged[codes]


def _from_text(column: Column, train: np.ndarray, is_named_id: bool) -> Category | LeftOut:
    name = column.name
    known, codes = _levels(column)
    is_filled = ~is_gap(known)
    if pc.match_substring_regex(known, _DATE).to_numpy(zero_copy_only=False)[is_filled].mean() >= MOSTLY:
        return LeftOut(name, "dates")

    counts = np.bincount(codes[train], minlength=len(known))
    different = np.count_nonzero(counts)
    if different > FEW:
        if is_named_id:
            return LeftOut(name, "ids")
        # Codes, such as those of tickets, are whole numbers in some rows and text in many others.
        are_ids = 2 * different > counts[is_filled].sum()
        could_be_codes = are_ids and not (column.values % 1 > 0).any()
        if column.share_of_numbers() > (MOSTLY if could_be_codes else 0.5):
            column.refuse(column.is_text, "write a number or nothing, or add the column to --ignore-columns")
        if are_ids:
            return LeftOut(name, "ids or free text")
    commonest = np.argsort(-counts, kind="stable")[:MOST_CATEGORIES]
    kept = np.sort(commonest[counts[commonest] > 1])
    if different == 1 or not len(kept):
        return LeftOut(name, "one value" if different == 1 else "ids or free text")
    places = np.full(len(known), -1, np.int8)
    places[kept] = np.arange(len(kept))
    return Category(name, places[codes], known.take(kept).to_pylist())


def _counts_rows(values: np.ndarray) -> bool:
    """Whether these whole numbers lie close together and yet never repeat, as no measurements would.

    In a file that is sorted by its label, such a column would give the answers away.
    """
    is_dense = values.max() - values.min() < 2 * len(values)
    if len(values) <= FEW or not is_dense or (values % 1).any():
        return False
    are_years = values.min() > _YEARS[0] and values.max() < _YEARS[1] and len(values) < _MOST_YEARS
    return not are_years and len(np.unique(values)) == len(values)
