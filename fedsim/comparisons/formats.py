"""A table as text for a terminal, as Markdown, as LaTeX and as CSV."""

import csv
import io
import shutil
import textwrap
from collections.abc import Callable

from fedsim.comparisons.table import Cells, Table
from fedsim.comparisons.text import for_latex, for_markdown

# Even the shortest table is wider than a paper's column, and would run off the page.
_SHRINK = r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
_GAP = "  "


def as_terminal(table: Table) -> str:
    """Headings take more lines if the table is wider than the terminal. If it still is, it comes in parts."""
    width = shutil.get_terminal_size().columns
    cells = table.cells()
    columns = [_terminal_column(cells, index, wrap=False) for index in range(len(cells.header))]
    if _width(columns) > width:
        columns = [_terminal_column(cells, index, wrap=True) for index in range(len(cells.header))]
    if _width(columns) <= width:
        return _side_by_side(columns)

    # Each part starts with the settings that tell the rows apart, or with numbers if those are too wide.
    chosen = len(table.comparison.chosen)
    figures = cells.numeric.start
    lead = columns[:chosen]
    rest = columns[figures:] + columns[chosen:figures]
    if _width(lead) > 0.6 * width:
        rest = lead + rest
        numbers = [[str(number)] for number in range(1, len(cells.rows) + 1)]
        lead = [_terminal_column(Cells(["#"], numbers, range(1)), 0, wrap=False)]
    parts = [[rest[0]]]
    for column in rest[1:]:
        if _width([*lead, *parts[-1], column]) > width:
            parts.append([])
        parts[-1].append(column)
    return "\n".join(_side_by_side(lead + part) for part in parts)


def as_markdown(table: Table) -> str:
    cells = table.cells()
    header, *rows = _aligned(cells, escape=for_markdown, least_width=3)
    rule = []
    for column, cell in enumerate(header):
        end = ":" if column in cells.numeric else "-"
        rule.append(end.rjust(len(cell), "-"))
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *rows))


def as_latex(table: Table) -> str:
    cells = table.cells()
    header, *rows = (" & ".join(line) + r" \\" for line in _aligned(cells, escape=for_latex))
    columns = "".join("r" if column in cells.numeric else "l" for column in range(len(cells.header)))
    lines = [
        r"% needs \usepackage{booktabs,graphicx}",
        _SHRINK,
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}}",
    ]
    return "\n".join(lines) + "\n"


def as_csv(table: Table) -> str:
    rows = table.values()
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


FORMATS: dict[str, Callable[[Table], str]] = {
    "terminal": as_terminal,
    "csv": as_csv,
    "markdown": as_markdown,
    "latex": as_latex,
}


def _aligned(cells: Cells, escape: Callable[[str], str], least_width: int = 1) -> list[list[str]]:
    """The header and the rows, with each column's cells padded to one width."""
    lines = [[escape(cell) for cell in line] for line in (cells.header, *cells.rows)]
    for column in range(len(cells.header)):
        width = max(least_width, *(len(line[column]) for line in lines))
        pad = str.rjust if column in cells.numeric else str.ljust
        for line in lines:
            line[column] = pad(line[column], width)
    return lines


def _terminal_column(cells: Cells, index: int, wrap: bool) -> list[str]:
    """Its heading, a rule and its cells, as lines of one width."""
    body = [row[index] for row in cells.rows]
    heading = [cells.header[index]]
    if wrap:
        room = max(len(text) for text in (*body, *heading[0].split()))
        heading = textwrap.wrap(heading[0], room, break_on_hyphens=False)
    width = max(len(text) for text in (*heading, *body))
    pad = str.rjust if index in cells.numeric else str.ljust
    return [pad(text, width) for text in (*heading, "-" * width, *body)]


def _width(columns: list[list[str]]) -> int:
    return len(_GAP.join(column[0] for column in columns))


def _side_by_side(columns: list[list[str]]) -> str:
    height = max(len(column) for column in columns)
    filled = [[" " * len(column[0])] * (height - len(column)) + column for column in columns]
    return "".join(_GAP.join(line).rstrip() + "\n" for line in zip(*filled, strict=True))
