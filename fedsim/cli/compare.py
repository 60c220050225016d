"""`fedsim compare`: from run folders to a table, curves and a report."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.cli import flags
from fedsim.cli.parser import read_options, wants_help
from fedsim.comparisons.options import LISTS, CurveOptions, TableOptions
from fedsim.errors import BadInput
from fedsim.network.settings import NetworkSettings
from fedsim.util.fields import types_of
from fedsim.util.names import choose
from fedsim.util.terminal import shows_bold

if TYPE_CHECKING:
    from fedsim.comparisons.results import Results

_FORMATS = ("terminal", "csv", "markdown", "latex")
_OTHER_SPELLINGS = {"md": "markdown", "tex": "latex", "table": "terminal", "text": "terminal"}
_USAGE = """usage: fedsim compare [PATH ...] [FLAGS]

Group runs by the settings that differ, fold their seeds, and tabulate and plot them.

  fedsim compare runs/study --pick lr --across partition --format latex

  PATH                     Runs, folders of runs or CSV files (runs)"""
_RETIMING = "Re-timing (what is not given stays as in each run):"


@dataclass(frozen=True)
class Output:
    """Output"""

    format: str = "terminal"
    """terminal, csv, markdown or latex, on standard output."""
    plot: str | None = None
    """The file for the curves: .png, .pdf or .svg (default: compare.png)."""
    no_plot: bool = False
    """Do not write compare.png."""
    report: str | None = None
    """One self-contained .html file with everything; also --html."""


def main(argv: list[str]) -> int:
    groups = (TableOptions, CurveOptions, Output)
    if wants_help(argv):
        parts = [f"{group.__doc__}:\n{flags.describe(group)}" for group in groups]
        network = flags.describe(NetworkSettings, defaults=dict.fromkeys(types_of(NetworkSettings)))
        print("\n\n".join([_USAGE, *parts, f"{_RETIMING}\n{network}"]))
        return 0
    kinds = {key: kind for group in (*groups, NetworkSettings) for key, kind in types_of(group).items()}
    paths, given = read_options(argv, kinds, spellings={"html": "report"}, repeatable=LISTS)
    paths = paths or ["runs"]
    output = Output(**_take(given, Output))
    curves = _take(given, CurveOptions)
    form = choose("format", _OTHER_SPELLINGS.get(output.format.lower(), output.format), _FORMATS)
    # numpy and matplotlib load only from here on, so that --help is instant.
    from fedsim.comparisons import files
    from fedsim.comparisons.results import compare
    from fedsim.comparisons.text import printable

    if output.report:
        files.check_report_name(output.report)
    results = compare(paths, **given)
    by_default = form == "terminal" and not (output.plot or output.report or output.no_plot)
    drawn = _draw(results, output, _usual_plot(paths) if by_default else None, curves)
    if form == "terminal":
        print(results.to_text(shows_bold()), *(f"{line}\n" for line in drawn), sep="", end="")
        return 0
    writers = {"csv": results.to_csv, "markdown": results.to_markdown, "latex": results.to_latex}
    print(writers[form](), end="", flush=True)
    # These formats are for files and programs, so remarks stay out of their way.
    for line in [*(f"note: {printable(note)}" for note in results.notes), *drawn]:
        print(line, file=sys.stderr)
    return 0


def _take(given: dict[str, Any], group: type) -> dict[str, Any]:
    return {key: given.pop(key) for key in types_of(group) if key in given}


def _usual_plot(paths: list[str]) -> Path:
    first = Path(paths[0]).expanduser()
    beside = first if len(paths) == 1 and first.is_dir() else Path()
    return beside / "compare.png"


def _draw(results: Results, output: Output, usual: Path | None, curves: dict[str, Any]) -> list[str]:
    """Write the plot and the report, and return what to say of them."""
    if not (output.plot or output.report or usual):
        return []
    missing = results.missing_curves(**curves)
    results.notes += [missing] if missing else []
    said = []
    if output.plot:
        results.plot(output.plot, **curves)
        said.append(f"plot: {output.plot}")
    if usual:
        # A plot that nobody asked for must not cost the table.
        try:
            results.plot(usual, **curves)
            said.append(f"plot: {usual}")
        except BadInput as error:
            results.notes.append(f"no plot: {error}")
    if output.report:
        results.report(output.report, **curves)
        said.append(f"report: {output.report}")
    return said
