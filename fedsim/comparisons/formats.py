"""A table as Markdown, LaTeX, HTML and CSV."""

import csv
import io
import math
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from fedsim.comparisons.fields import MISSING
from fedsim.comparisons.layout import Cell, Column, Layout
from fedsim.comparisons.names import show
from fedsim.comparisons.table import Table
from fedsim.comparisons.text import for_latex, for_markdown
from fedsim.runs.folder import escape_formula

# Even the shortest table is wider than a paper's column, and would run off the page.
_FIT_WIDTH = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
# The rest of the page is for the caption and the footnotes.
_FIT_HEIGHT = r"\resizebox*{!}{\ifdim\totalheight>.8\textheight.8\textheight\else\totalheight\fi}{%"
_MOST_ROWS_THAT_FIT = 30


def as_markdown(layout: Layout) -> str:
    """Markdown has one row of headings, and no cell that spans columns."""
    columns = layout.columns
    lines = [[for_markdown(": ".join(filter(None, (column.span, column.heading)))) for column in columns]]
    for index, row in enumerate(layout.rows):
        if index in layout.sections:
            lines.append([f"*{for_markdown(layout.sections[index])}*", *[""] * (len(columns) - 1)])
        lines.append([_markdown_cell(cell) for cell in row])
    header, *rows = _aligned(lines, columns, least_width=3)
    rule = [
        (":" if column.is_numeric else "-").rjust(len(heading), "-")
        for column, heading in zip(columns, header, strict=True)
    ]
    text = "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *rows))
    if layout.footnotes:
        text += f"\n{for_markdown(' '.join(layout.footnotes))}\n"
    return text


def as_latex(layout: Layout) -> str:
    columns = layout.columns
    texts = [[for_latex(column.heading) for column in columns]]
    texts += [[_latex_cell(*each) for each in zip(row, columns, strict=True)] for row in layout.rows]
    header, *rows = (" & ".join(line) + r" \\" for line in _aligned(texts, columns))
    body = []
    for index, row in enumerate(rows):
        if index in layout.sections:
            body += [r"\addlinespace"] if index else []
            body.append(
                rf"\multicolumn{{{len(columns)}}}{{l}}{{\emph{{{for_latex(layout.sections[index])}}}}} \\"
            )
        body.append(row)
    boxes = [_FIT_HEIGHT, _FIT_WIDTH] if len(body) > _MOST_ROWS_THAT_FIT else [_FIT_WIDTH]
    lines = [
        r"% needs \usepackage{booktabs,graphicx}",
        r"\noindent" + "\n".join(boxes),
        rf"\begin{{tabular}}{{{''.join('r' if column.is_numeric else 'l' for column in columns)}}}",
        r"\toprule",
        *_latex_spans(columns),
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}" + "}" * len(boxes),
    ]
    if layout.footnotes:
        lines.append(rf"\par\smallskip{{\footnotesize\noindent {for_latex(' '.join(layout.footnotes))}\par}}")
    return "\n".join(lines) + "\n"


def as_html(layout: Layout, notes: Sequence[str]) -> str:
    """For a report or a notebook."""
    return from_template("table.html", layout=layout, spans=_spans(layout.columns), notes=notes)


def from_template(name: str, **values: Any) -> str:
    """A template of this package, filled with escaped values."""
    import jinja2  # Other formats need not wait for it.

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string((Path(__file__).parent / name).read_text("utf-8")).render(**values)


def as_csv(table: Table) -> str:
    rows = table.values()
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(escape_formula, rows[0]))
    settings = len(table.comparison.keys)
    for row in rows:
        values = list(row.values())
        texts = [escape_formula(each) if isinstance(each, str) else show(each) for each in values[:settings]]
        figures = ["" if isinstance(each, float) and math.isnan(each) else each for each in values[settings:]]
        writer.writerow(texts + figures)
    return text.getvalue()


def _markdown_cell(cell: Cell) -> str:
    text = for_markdown(cell.text)
    return f"**{text}**" if cell.is_best else text


def _latex_cell(cell: Cell, column: Column) -> str:
    if cell.text == MISSING:
        return "--"
    text = for_latex(cell.text)
    if column.is_numeric:
        text = re.sub("^-", "$-$", text)
    return rf"\textbf{{{text}}}" if cell.is_best else text


def _spans(columns: list[Column]) -> list[tuple[str, int]]:
    """Each upper heading with its count of columns, or nothing if the table has none."""
    if not any(column.span for column in columns):
        return []
    return [(span, len(list(block))) for span, block in groupby(columns, lambda column: column.span)]


def _latex_spans(columns: list[Column]) -> list[str]:
    headings = []
    rules = []
    first = 1
    for span, count in _spans(columns):
        headings.append(rf"\multicolumn{{{count}}}{{c}}{{{for_latex(span)}}}")
        if span:
            rules.append(rf"\cmidrule(lr){{{first}-{first + count - 1}}}")
        first += count
    return [" & ".join(headings) + r" \\", " ".join(rules)] if headings else []


def _aligned(lines: list[list[str]], columns: list[Column], least_width: int = 1) -> list[list[str]]:
    """The lines, with each column's cells padded to one width."""
    for index, column in enumerate(columns):
        width = max(least_width, *(len(line[index]) for line in lines))
        pad = str.rjust if column.is_numeric else str.ljust
        for line in lines:
            line[index] = pad(line[index], width)
    return lines
