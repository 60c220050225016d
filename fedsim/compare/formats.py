"""A table as text for a terminal, as Markdown, as LaTeX and as CSV."""

import csv
import io
from collections.abc import Callable

from fedsim.compare.table import Cells, Table
from fedsim.compare.text import for_latex, for_markdown

# Even the shortest table is wider than a paper's column, and would run off the page.
_SHRINK = r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


def as_terminal(table: Table) -> str:
    header, *rows = _aligned(table.cells(), escape=str)
    rule = ["-" * len(cell) for cell in header]
    return "".join("  ".join(line).rstrip() + "\n" for line in (header, rule, *rows))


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
