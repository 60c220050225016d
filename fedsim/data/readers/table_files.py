"""The columns of a CSV file, a Parquet file or a data frame, in one form."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from fedsim.errors import BadInput, require
from fedsim.util.names import choose, normalise_name
from fedsim.util.numbers import Numbers, parse, read_numbers
from fedsim.util.sheets import NoHeader, Sheet, read_sheet

MOST_BYTES = 2 * 10**9
"""Of a table in memory, uncompressed."""

_TOO_LARGE = f"is larger than the {MOST_BYTES // 10**9} GB that a table may have; use fewer rows or columns"
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """A user's table. A column is known by its place in `header`."""

    source: str
    header: list[str]
    columns: list[pa.ChunkedArray]
    sheet: Sheet | None = None
    """What it was cut from, if it was text."""

    def __len__(self) -> int:
        return len(self.columns[0])

    def place(self, row: int) -> str:
        return self.sheet.place(row) if self.sheet else f"{self.source}, row {row + 1}"

    def has(self, name: str) -> bool:
        return spelling(name) in self._spellings

    def find(self, name: str) -> int:
        """The column of this name. Letter case and separators count only where they tell two apart."""
        if not self.has(name):
            raise _unknown_column(self.source, name, self.header)
        exact = [index for index, heading in enumerate(self.header) if heading == name]
        found = exact or self._spellings[spelling(name)]
        require(len(found) == 1, f"{self.source} has {len(found)} columns named {name}; rename or remove one")
        return found[0]

    def text(self, index: int, trim: bool = True) -> pa.ChunkedArray:
        """A column's cells as text, which is empty for a gap."""
        column = self.columns[index]
        if self.sheet:
            return column
        try:
            cells = column.cast(pa.string()).fill_null("")
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise BadInput(
                f"{self.source}: the column {self.header[index]} holds {column.type}, which is neither "
                "a number nor text; leave it out with --ignore-columns"
            ) from None
        return pc.utf8_trim_whitespace(cells) if trim else cells

    def numbers(self, indices: Sequence[int]) -> dict[int, Numbers]:
        if self.sheet:
            return read_numbers(self.sheet, indices)
        return {index: self._typed_numbers(index) for index in indices}

    def _typed_numbers(self, index: int) -> Numbers:
        column = self.columns[index]
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            return Numbers(column.cast(pa.float64(), safe=False).to_numpy(), np.zeros(len(column), bool))
        return parse(self.text(index), ".")

    @cached_property
    def _spellings(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for index, heading in enumerate(self.header):
            places.setdefault(spelling(heading), []).append(index)
        return places


def spelling(name: str) -> str:
    return normalise_name("".join(name.split()))


def open_table(path: Path, named: str) -> Table:
    """`named` is a column that it must have, or several with commas between them."""
    try:
        table = _open_parquet(path) if path.suffix.lower() in (".parquet", ".pq") else _open_text(path, named)
    except (OSError, pa.ArrowException) as error:
        raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    require(table.columns and len(table), f"{path} has no rows under its header")
    return table


def from_frame(frame: Any, source: str) -> Table:
    """From a pyarrow table or a pandas frame."""
    table = frame if isinstance(frame, pa.Table) else pa.Table.from_pandas(frame, preserve_index=False)
    require(table.num_rows, f"{source} has no rows")
    return Table(source, [" ".join(name.split()) for name in table.column_names], table.columns)


def _open_parquet(path: Path) -> Table:
    with pyarrow.parquet.ParquetFile(path) as file:
        # A small file can stand for a huge table.
        require(8 * file.metadata.num_rows * file.metadata.num_columns <= MOST_BYTES, f"{path} {_TOO_LARGE}")
        batches = []
        size = 0
        for batch in file.iter_batches(use_threads=False):
            size += batch.nbytes
            require(size <= MOST_BYTES, f"{path} {_TOO_LARGE}")
            batches.append(batch)
        return from_frame(pa.Table.from_batches(batches, file.schema_arrow), str(path))


def _open_text(path: Path, named: str) -> Table:
    require(path.stat().st_size <= MOST_BYTES, f"{path} {_TOO_LARGE}")
    with pa.input_stream(str(path)) as stream:
        content = stream.read(MOST_BYTES + 1)
    require(len(content) <= MOST_BYTES, f"{path} {_TOO_LARGE}")
    require(content.strip(), f"{path} is empty")
    require(not content.startswith(b"PK\3\4"), f"{path} is a workbook or an archive; save the table as CSV")
    first = named.split(",")[0]
    sought = {spelling(named), spelling(first)}

    def is_header(names: list[str]) -> bool:
        return sum(map(bool, names)) > 1 and any(spelling(name) in sought for name in names)

    try:
        sheet = read_sheet(path, content, is_header)
    except NoHeader as error:
        require(
            sum(map(bool, error.likeliest)) > 1,
            f"{path} needs a header row with several columns, separated by commas, semicolons or tabs",
        )
        raise _unknown_column(str(path), first, error.likeliest) from None
    _refuse_total(sheet)
    return Table(str(path), sheet.header, sheet.columns, sheet)


def _refuse_total(sheet: Sheet) -> None:
    """A spreadsheet's sum would pass for one huge sample."""
    for column in sheet.columns if len(sheet.lines) else []:
        last = column[-1]
        if _TOTAL.fullmatch(last.as_py()) and pc.sum(pc.equal(column, last)).as_py() == 1:
            raise BadInput(f"{sheet.place(-1)}: this looks like a row of totals; remove it")


def _unknown_column(source: str, name: str, header: list[str]) -> BadInput:
    try:
        choose("column", name, [heading[:60] for heading in header if heading and heading.isprintable()])
    except BadInput as error:
        return BadInput(f"{source}: {error}")
    return BadInput(f"{source}: unknown column {name!r}")
