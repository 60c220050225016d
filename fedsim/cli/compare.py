"""`fedsim compare`: from run folders to a table, curves and a report."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.cli import flags
from fedsim.cli.parser import read_options, wants_help
from fedsim.errors import BadInput, require
from fedsim.network.settings import NetworkSettings
from fedsim.util.fields import flag, types_of
from fedsim.util.names import choose

if TYPE_CHECKING:
    from fedsim.comparisons.plots.curves import View
    from fedsim.comparisons.table import Table

AXES = {"epoch": "epoch", "round": "round", "bytes": "bytes", "time": "sim_s", "wall": "wall_s"}
_OTHER_SPELLINGS = {
    **{"epochs": "epoch", "rounds": "round", "sim_s": "time", "wall_s": "wall"},
    **{"md": "markdown", "tex": "latex", "table": "terminal", "text": "terminal"},
}
_USAGE = """usage: fedsim compare [PATH ...] [FLAGS]

Group runs by the settings that differ, fold their seeds, and tabulate and plot them.

  PATH                     Runs, folders of runs or CSV files (runs)"""
_RETIMING = "Re-timing (what is not given stays as in each run):"


@dataclass(frozen=True)
class Options:
    """The flags of the table and the figures."""

    format: str = "terminal"
    """terminal, csv, markdown or latex, on standard output."""
    metric: str | None = None
    """What the table, --target, --pick and the plot go by, such as auc (default: the task's goal)."""
    better: str | None = None
    """higher or lower, for a metric that does not say which way is better."""
    target: str | None = None
    """Give the rounds, bytes and time to this test score; accuracy is in percent."""
    pick: str | None = None
    """Keep the best value of these settings on validation data: lr or lr,mu."""
    columns: str | None = None
    """Add these columns of metrics.csv to the table: test_loss,drift."""
    per_client: bool = False
    """Add the mean and the worst tenth of clients' scores."""
    each: bool = False
    """Give each run its own row, folding no seeds."""
    plot: str | None = None
    """The file for the curves: .png, .pdf or .svg (default: compare.png)."""
    no_plot: bool = False
    """Do not write compare.png."""
    report: str | None = None
    """One self-contained .html file with everything; also --html."""
    x: str | None = None
    """epoch, round, bytes, time or wall (default: time with --target or re-timing, else epoch)."""
    y: str | None = None
    """The column of metrics.csv to draw (default: the metric, beside any personal one)."""
    panel: str | None = None
    """A panel for each value of this setting, or none (default: chosen for you)."""
    log_x: bool | None = None
    """A logarithmic axis (default: if lengths differ fourfold)."""


def main(argv: list[str]) -> int:
    if wants_help(argv):
        network = flags.describe(NetworkSettings, defaults=dict.fromkeys(types_of(NetworkSettings)))
        print(f"{_USAGE}\n{flags.describe(Options)}\n\n{_RETIMING}\n{network}")
        return 0
    kinds = types_of(Options) | types_of(NetworkSettings)
    paths, given = read_options(argv, kinds, spellings={"html": "report"}, repeatable=["pick", "columns"])
    paths = paths or ["runs"]
    changes = _network_changes(given)
    args = Options(**given)
    # numpy and matplotlib load only from here on, so that --help is instant.
    from fedsim.comparisons import goal, grouping, picking, records, retime
    from fedsim.comparisons.formats import FORMATS
    from fedsim.comparisons.table import Table
    from fedsim.comparisons.text import printable

    form = choose("format", _respell(args.format), FORMATS)
    require(
        not args.report or Path(args.report).suffix.lower() in (".html", ".htm"),
        f"--report {args.report}: name the file to write, ending in .html, and give the runs before it",
    )
    require(not (args.pick and args.each), "--pick compares means over seeds; leave out --each")
    notes: list[str] = []
    runs = records.collect(paths, notes)
    if changes:
        retime.retime(runs, changes, notes)
    comparison = grouping.compare(runs, notes, args.each)
    metric = goal.find_column(runs, args.metric) if args.metric else None
    further = [goal.find_column(runs, name) for name in args.columns.split(",")] if args.columns else []
    if args.better:
        goal.override_direction(runs, metric or goal.shared_headline(runs, "--better"), args.better)
    target = None
    if args.target is not None:
        target = goal.read_target(runs, metric or goal.shared_headline(runs, "--target"), args.target)
    if args.pick:
        picking.pick(comparison, args.pick.split(","), notes, metric)
    if changes:
        notes.append("re-timed for " + " ".join(f"{flag(key)} {value}" for key, value in changes.items()))

    table = Table(comparison, target, args.per_client, metric, further)
    by_default = form == "terminal" and not args.report and not args.no_plot
    view = None
    if args.plot or args.report or by_default:
        view = _view(args, table, timed=bool(changes) or target is not None, notes=notes)
    print(FORMATS[form](table), end="", flush=True)
    # Other formats are for files and programs, so their remarks stay out of the way.
    remarks = sys.stdout if form == "terminal" else sys.stderr
    for note in notes:
        print(f"note: {printable(note)}", file=remarks)
    if view:
        for line in _draw(args, paths, table, view, notes, by_default):
            print(line, file=remarks)
    return 0


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _respell(name: str) -> str:
    return _OTHER_SPELLINGS.get(name.lower(), name)


def _network_changes(given: dict[str, Any]) -> dict[str, Any]:
    """Take the flags of the simulated clock out of `given`, and check them."""
    changes = {name: given.pop(name) for name in types_of(NetworkSettings) if name in given}
    checked = NetworkSettings(**changes)
    return {name: getattr(checked, name) for name in changes}


def _view(args: Options, table: Table, timed: bool, notes: list[str]) -> View | None:
    """What to draw, or None if no run has been evaluated yet."""
    from fedsim.comparisons.goal import find_column
    from fedsim.comparisons.plots import curves, figures, panels

    if args.plot:
        figures.check_suffix(_path(args.plot))
    comparison = table.comparison
    runs = comparison.runs
    y = find_column(runs, args.y) if args.y else table.metric
    drawn = y or " or ".join(table.headlines)
    if args.panel is None:
        panel = panels.choose_panel(comparison)
    elif args.panel.lower() == "none":
        panel = None
    else:
        panel = comparison.find_key(args.panel)
        count = len({group.settings.get(panel) for group in comparison.groups})
        require(
            count <= panels.MAX_PANELS,
            f"--panel {panel} has {count} values; the limit is {panels.MAX_PANELS}",
        )
    if args.x:
        axes = [AXES[choose("axis", _respell(args.x), AXES)]]
    else:
        axes = ["sim_s", "epoch", "round"] if timed else ["epoch", "round"]

    def lacking(x: str) -> list[Path]:
        return [run.path for run in runs if not curves.View(x, y).shows(run)]

    x = min(axes, key=lambda x: len(lacking(x)))
    missing = lacking(x)
    if missing:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        notes.append(f"no curve of {drawn} against {x} for {missing[0]}{more}")
    if len(missing) == len(runs) and not args.report:
        require(not args.plot, f"no run has {drawn} against {x} to plot; choose another --x or --y")
        return None
    return curves.View(x, y, panel, table.target, args.log_x)


def _draw(
    args: Options, paths: list[str], table: Table, view: View, notes: list[str], by_default: bool
) -> list[str]:
    """Write the plot and the report, and return what to say of them."""
    from fedsim.comparisons.plots import curves, figures

    said = []
    if args.plot or by_default:
        first = _path(paths[0])
        beside = first if len(paths) == 1 and first.is_dir() else Path()
        path = _path(args.plot) if args.plot else beside / "compare.png"
        try:
            with figures.style(), figures.writing(path) as temporary:
                curves.curves_figure(table.comparison, view).savefig(temporary)
            said.append(f"plot: {path}")
        except BadInput as error:
            if args.plot:
                raise
            said.append(f"note: {error}; name another file with --plot")
    if args.report:
        from fedsim.comparisons.plots import report

        with figures.writing(_path(args.report)) as temporary:
            temporary.write_text(report.render(table, view, notes), encoding="utf-8", errors="replace")
        said.append(f"report: {_path(args.report)}")
    return said
