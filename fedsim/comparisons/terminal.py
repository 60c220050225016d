"""A table in a terminal of any width."""

import textwrap
from itertools import groupby

from fedsim.comparisons.layout import Cell, Column, Layout

_GAP = "  "
_MOST_FOR_LABELS = 0.6
"""The share of the width that the rows' names may take in each part of a table."""


def as_terminal(layout: Layout, width: int, bold: bool = False) -> str:
    """Headings take more lines if the table is too wide. If it still is, it comes in parts."""
    wrap = _width(layout.columns, wrap=False) > width
    labels = layout.labels
    figures = layout.figures
    # Each part starts with the names of the rows, or with numbers if those are too wide.
    if _width(layout.columns, wrap) > width and _width(labels, wrap) > _MOST_FOR_LABELS * width:
        figures = labels + figures
        labels = [Column("#", [Cell(str(index + 1)) for index in range(len(layout.rows))], is_numeric=True)]
    parts: list[list[Column]] = [[]]
    for block in _spans(figures):
        # Columns under one heading stay together if they can.
        pieces = [block] if block[0].span and _width(labels + block, wrap) <= width else [[c] for c in block]
        for piece in pieces:
            if parts[-1] and _width(labels + parts[-1] + piece, wrap) > width:
                parts.append([])
            parts[-1] += piece
    text = "\n".join(_part(labels + part, layout.sections, wrap, bold) for part in parts)
    return text + "".join(wrapped(note, width) + "\n" for note in layout.footnotes)


def wrapped(note: str, width: int) -> str:
    """Broken only at spaces, so that a path or a name stays whole."""
    return textwrap.fill(note, width, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)


def _spans(columns: list[Column]) -> list[list[Column]]:
    return [list(block) for _, block in groupby(columns, lambda column: column.span)]


def _widths(block: list[Column], wrap: bool) -> list[int]:
    """Of columns that share a heading, for which the first makes room."""
    widths = []
    for column in block:
        heading = column.heading.split() if wrap else [column.heading]
        widths.append(max(len(text) for text in (*heading, *(cell.text for cell in column.cells), "-")))
    widths[0] += max(0, len(block[0].span) - _total(widths))
    return widths


def _total(widths: list[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _width(columns: list[Column], wrap: bool) -> int:
    return _total([width for block in _spans(columns) for width in _widths(block, wrap)])


def _part(columns: list[Column], sections: dict[int, str], wrap: bool, bold: bool) -> str:
    blocks = _spans(columns)
    widths = [width for block in blocks for width in _widths(block, wrap)]
    lines = []
    if any(column.span for column in columns):
        rooms = [(block[0].span, _total(_widths(block, wrap))) for block in blocks]
        lines.append([span.center(room) for span, room in rooms])
        lines.append([("-" if span else " ") * room for span, room in rooms])

    def line(cells: list[Cell]) -> list[str]:
        return [_padded(*each, bold) for each in zip(cells, columns, widths, strict=True)]

    headings = [
        textwrap.wrap(column.heading, width, break_on_hyphens=False)
        for column, width in zip(columns, widths, strict=True)
    ]
    for above in range(max(map(len, headings)), 0, -1):
        lines.append(line([Cell(heading[-above] if above <= len(heading) else "") for heading in headings]))
    lines.append(["-" * width for width in widths])
    for index in range(len(columns[0].cells)):
        if index in sections:
            lines += [[], [f"{sections[index]}:"]] if index else [[f"{sections[index]}:"]]
        lines.append(line([column.cells[index] for column in columns]))
    return "".join(_GAP.join(texts).rstrip() + "\n" for texts in lines)


def _padded(cell: Cell, column: Column, width: int, bold: bool) -> str:
    padding = " " * (width - len(cell.text))
    text = f"\x1b[1m{cell.text}\x1b[0m" if bold and cell.is_best else cell.text
    return padding + text if column.is_numeric else text + padding
