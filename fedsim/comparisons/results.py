"""`fedsim.compare`, and the tables and figures that it gives. The command prints the same ones."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from fedsim.comparisons import formats, goal, grouping, picking, records, retime, selection, terminal
from fedsim.comparisons.files import Place, check_report_name, write
from fedsim.comparisons.identity import identify
from fedsim.comparisons.layout import lay_out
from fedsim.comparisons.names import Names
from fedsim.comparisons.options import LISTS, CurveOptions, TableOptions, items, pairs
from fedsim.comparisons.table import Table
from fedsim.comparisons.text import printable
from fedsim.errors import require
from fedsim.network.settings import NetworkSettings
from fedsim.trained.run import Run
from fedsim.util.fields import convert, flag, types_of
from fedsim.util.names import choose

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from fedsim.comparisons.plots.curves import View

Source: TypeAlias = "Place | Results | Iterable[Source]"


def compare(*sources: Source, **options: Any) -> Results:
    """Fold runs over their seeds, and return their tables and curves.

    A source is a folder of runs, a CSV file, a `Run`, or a list of these; by default it is `runs/`. The
    keywords are the flags of `fedsim compare`, and take lists and dicts:

        results = fedsim.compare("runs/study", pick="lr", across="partition", names={"overlap": "Ours"})
        results.table                  # a DataFrame
        results.plot(x="time")         # a matplotlib figure
        results.to_latex("table.tex")

    The `Results` of a sweep or a comparison are a source too, and bring their keywords along.
    """
    places: list[Place] = []
    inherited: dict[str, Any] = {}
    for source in _flattened(sources or ["runs"]):
        if isinstance(source, Results):
            places += source._places
            inherited |= source._keywords
        else:
            places.append(source)
    require(places, "there are no runs to compare")
    return Results(places, inherited | options)


class Results:
    """Runs as they were when they were read, folded over their seeds. A notebook shows it as a table.

    `table`, `runs` and `metrics` are DataFrames, and `plot` gives a figure. `notes` says what was left out.
    """

    def __init__(self, places: list[Place], keywords: Mapping[str, Any]) -> None:
        """Use `fedsim.compare`."""
        # A `Run` is kept as it is, since it may know of a model that was passed as an object.
        self._places = [
            each if isinstance(each, Run) else Path(each).expanduser().absolute() for each in places
        ]
        self._keywords = dict(keywords)
        self._options, changes = _read_keywords(keywords)
        self.notes: list[str] = []
        self._table = _tabulate([os.fspath(each) for each in places], self._options, changes, self.notes)
        self._folders = {run.path: run.path.absolute() for run in self._table.comparison.runs}
        self._layout = lay_out(self._table, self._options)
        if not self._options.footnotes:
            self.notes += self._layout.footnotes
            self._layout = replace(self._layout, footnotes=[])

    @property
    def table(self) -> pd.DataFrame:
        """A row for each experiment: the settings that differ, and each figure's `_mean` and `_std`."""
        from fedsim.comparisons import frames

        return frames.of_groups(self._table)

    @property
    def runs(self) -> pd.DataFrame:
        """A row for each run: the settings that differ, its seed, status, path and last evaluation."""
        from fedsim.comparisons import frames

        return frames.of_runs(self._table.comparison)

    @property
    def metrics(self) -> pd.DataFrame:
        """A row for each evaluation of each run. `lr` is the setting, and `lr_logged` the schedule."""
        from fedsim.comparisons import frames

        return frames.of_evaluations(self._table.comparison)

    def run(self, **settings: Any) -> Run:
        """The one run with these settings, as in `results.run(algo="fedavg", seed=0).model()`."""
        found, _ = selection.select(self._table.comparison.runs, settings)
        require(len(found) == 1, f"{len(found)} runs have these settings; name more, such as seed=0")
        path = found[0].path
        known = (each for each in self._places if isinstance(each, Run) and each.path == path)
        return next(known, Run(self._folders[path]))

    def plot(self, path: Place | None = None, **options: Any) -> Figure:
        """The learning curves, which are also saved if a .png, .pdf or .svg file is named.

        The keywords are `x` (epoch, round, bytes, time or wall), `y`, `panel` and `log_x`.
        """
        from fedsim.comparisons.plots import curves, figures

        view = self._view(options)
        comparison = self._table.comparison
        require(
            any(view.shows(run) for run in comparison.runs),
            f"no run has {self._drawn(view)} to plot; choose another --x or --y",
        )
        with figures.style():
            figure = curves.curves_figure(comparison, view)
        if path is not None:
            figures.save(figure, path)
        return figure

    def report(self, path: Place, **options: Any) -> None:
        """Write one HTML file with the table, curves, partitions and a timeline. Keywords are `plot`'s."""
        from fedsim.comparisons.plots import report

        check_report_name(path)
        write(report.render(self._table, self._repr_html_(), self._view(options)), path)

    def missing_curves(self, **options: Any) -> str | None:
        """A remark on the runs that `plot` would leave out with these keywords, if there are any."""
        from fedsim.comparisons.plots.view import without_curves

        view = self._view(options)
        missing = without_curves(self._table.comparison, view)
        if not missing:
            return None
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        return f"no curve of {self._drawn(view)} for {missing[0]}{more}"

    def to_latex(self, path: Place | None = None) -> str:
        """The table for a paper, also written to `path` if given. It needs booktabs and graphicx."""
        return write(formats.as_latex(self._layout), path)

    def to_markdown(self, path: Place | None = None) -> str:
        """The table as Markdown, also written to `path` if given."""
        return write(formats.as_markdown(self._layout), path)

    def to_csv(self, path: Place | None = None) -> str:
        """`table` as CSV, also written to `path` if given."""
        return write(formats.as_csv(self._table), path)

    def to_text(self, bold: bool = False) -> str:
        """The table and the notes, as wide as the terminal."""
        width = shutil.get_terminal_size().columns
        notes = [terminal.wrapped(f"note: {printable(note)}", width) + "\n" for note in self.notes]
        return terminal.as_terminal(self._layout, width, bold) + "".join(notes)

    def __repr__(self) -> str:
        return self.to_text().rstrip("\n")

    def _repr_html_(self) -> str:
        return formats.as_html(self._layout, self.notes)

    def _view(self, options: Mapping[str, Any]) -> View:
        from fedsim.comparisons.plots.view import choose_view

        kinds = types_of(CurveOptions)
        checked = {choose("keyword", key, kinds): value for key, value in options.items()}
        curve = CurveOptions(**{key: convert(key, kinds[key], value) for key, value in checked.items()})
        return choose_view(self._table, curve, items(self._options.across))

    def _drawn(self, view: View) -> str:
        return f"{view.y or ' or '.join(self._table.headlines)} against {view.x}"


def _flattened(sources: Iterable[Source]) -> Iterator[Place | Results]:
    for source in sources:
        if isinstance(source, str | os.PathLike | Results):
            yield source
        else:
            require(isinstance(source, Iterable), f"compare takes paths, runs and results, not {source!r}")
            yield from _flattened(source)


def _read_keywords(keywords: Mapping[str, Any]) -> tuple[TableOptions, dict[str, Any]]:
    """The table's options, and the changes to the simulated clock."""
    kinds = types_of(TableOptions) | types_of(NetworkSettings)
    given = {}
    for typed, value in keywords.items():
        require(typed not in types_of(CurveOptions), f"{typed} is for the curves: give it to .plot()")
        key = choose("keyword", typed, kinds)
        if value is not None:
            given[key] = value if key in (*LISTS, "target") else convert(key, kinds[key], value)
    changes = {field.name: given.pop(field.name) for field in fields(NetworkSettings) if field.name in given}
    checked = NetworkSettings(**changes)
    return TableOptions(**given), {name: getattr(checked, name) for name in changes}


def _tabulate(paths: list[str], options: TableOptions, changes: dict[str, Any], notes: list[str]) -> Table:
    found = records.collect(paths, notes)
    runs, order = selection.select(found, pairs("where", options.where))
    if changes:
        retime.retime(runs, changes, notes)
    comparison = grouping.compare(runs, notes, options.each, order)
    comparison.is_timed = bool(changes) or options.target is not None
    if options.names:
        # The user's names may be for runs that --where has left out.
        settings = [*identify(found).values(), *(group.settings for group in comparison.groups)]
        columns = {name for run in found for name in run.metrics} | {"bytes"}
        comparison.names = Names(settings, columns, pairs("names", options.names))
    metric = goal.find_column(runs, options.metric) if options.metric else None
    if options.better:
        goal.override_direction(runs, metric or goal.shared_headline(runs, "--better"), options.better)
    target = None
    if options.target is not None:
        column = metric or goal.shared_headline(runs, "--target")
        target = goal.read_target(runs, column, str(options.target))
    if options.pick:
        picking.pick(comparison, items(options.pick), notes, metric)
    if changes:
        notes.append("re-timed for " + " ".join(f"{flag(key)} {value}" for key, value in changes.items()))
    return Table(comparison, target, options.per_client, metric, options.decimals)
