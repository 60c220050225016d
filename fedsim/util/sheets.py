"""Delimited text, as a program or a spreadsheet saves it, cut into cells by pyarrow."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedsim.errors import BadInput, require

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50
_BLOCK = 2**24
"""The bytes that are parsed at once, and so the longest row."""


class NoHeader(BadInput):
    """No row near the top of the file has the names that were sought."""

    def __init__(self, path: Path, likeliest: list[str]) -> None:
        super().__init__(f"{path} has no header row")
        self.likeliest = likeliest


@dataclass(frozen=True)
class Sheet:
    """The rows under a header, less the empty ones. Cells are text, without spaces around it."""

    path: Path
    header: list[str]
    columns: list[pa.ChunkedArray]
    lines: np.ndarray
    """Each row's number in the file, as a spreadsheet shows it."""
    delimiter: str

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    line: int
    end: int
    """The byte at which the rows begin."""


def read_sheet(path: Path, content: bytes, is_header: Callable[[list[str]], bool]) -> Sheet:
    """The header is the first row that `is_header` accepts, and the rows above it are titles."""
    require(b"\0" not in content[:1000], f"{path} is not UTF-8 text; save it as CSV in UTF-8")
    seen = []
    for header in _possible_headers(content):
        if is_header(header.names):
            return _read_under(header, path, content)
        seen.append(header.names)
    raise NoHeader(path, max(seen, key=lambda names: sum(map(bool, names)), default=[]))


def _possible_headers(content: bytes) -> Iterator[_Header]:
    lines = content[:_BLOCK].splitlines(keepends=True)[:_MOST_TITLE_LINES]
    ends = list(accumulate(map(len, lines)))
    for start in range(len(lines)):
        for delimiter in _DELIMITERS:
            texts = (line.decode("utf-8-sig", errors="replace") for line in lines[start:])
            reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
            try:
                names = [" ".join(cell.split()) for cell in next(reader)]
            except csv.Error:
                continue
            yield _Header(names, delimiter, start + 1, ends[start + reader.line_num - 1])


def _read_under(header: _Header, path: Path, content: bytes) -> Sheet:
    misfits: list[pyarrow.csv.InvalidRow] = []
    empty: list[int] = []

    def judge(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(_DELIMITERS + ' "'):
            misfits.append(row)
            return "error"
        empty.append(row.number - 1)
        return "skip"

    # Tab-separated text often has stray quotes, and one of those would swallow the rows after it.
    has_tabs = header.delimiter == "\t"
    keys = [str(index) for index in range(len(header.names))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(content)[header.end :] if header.end < len(content) else b"\n"),
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=_BLOCK),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter,
                quote_char=False if has_tabs else '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=judge,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if misfits:
            raise BadInput(_describe_misfit(path, header, misfits[0])) from error
        require("UTF8" not in str(error), f"{path} is not UTF-8 text; save it as CSV in UTF-8")
        raise BadInput(f"cannot read {path} as CSV: {error}") from error

    lines = header.line + 1 + np.delete(np.arange(table.num_rows + len(empty)), empty)
    columns = table.columns
    if b'"' in content:
        if has_tabs:
            columns = [_unquoted(column) for column in columns]
        elif content.count(b'"', header.end) % 2:
            _refuse_open_quote(path, columns, lines)
    columns = [pc.utf8_trim_whitespace(column) for column in columns]
    is_filled = np.zeros(len(lines), bool)
    for column in columns:
        is_filled |= to_numpy(pc.binary_length(column)) > 0
        if is_filled.all():
            return Sheet(path, header.names, columns, lines, header.delimiter)
    columns = [column.filter(is_filled) for column in columns]
    return Sheet(path, header.names, columns, lines[is_filled], header.delimiter)


def to_numpy(column: pa.ChunkedArray) -> np.ndarray:
    """Numbers without nulls. pyarrow's own conversion imports pandas, which takes longer than most tables."""
    if not len(column):
        return np.empty(0, column.type.to_pandas_dtype())
    return np.concatenate([np.from_dlpack(chunk) for chunk in column.chunks])


def _describe_misfit(path: Path, header: _Header, row: pyarrow.csv.InvalidRow) -> str:
    if row.actual_columns > row.expected_columns and header.delimiter == ",":
        advice = "quote text that holds a comma; with decimal commas, separate the cells by semicolons"
    else:
        advice = "mend or remove that row"
    cells = f"{row.actual_columns} cell{'s' if row.actual_columns > 1 else ''}"
    return f"{path}, line {header.line + row.number}: {cells} under {row.expected_columns} headings; {advice}"


def _unquoted(column: pa.ChunkedArray) -> pa.ChunkedArray:
    is_quoted = pc.match_substring_regex(column, '^"([^"]|"")*"$')
    inner = pc.replace_substring(pc.utf8_slice_codeunits(column, 1, -1), '""', '"')
    return pc.if_else(is_quoted, inner, column)


def _refuse_open_quote(path: Path, columns: list[pa.ChunkedArray], lines: np.ndarray) -> None:
    """In the last column, such a quote makes one cell of all the rows after it."""
    spans_lines = pc.match_substring_regex(columns[-1], "[\r\n]").to_numpy()
    if spans_lines.any():
        line = lines[np.flatnonzero(spans_lines)[-1]]
        raise BadInput(f'{path}, line {line}: a quote (") is not closed; close it or remove it')
