"""Learning curves: a line and a band for each group, in panels that share a legend."""

import math
import textwrap
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from fedsim.comparisons.goal import Target, scoring_of
from fedsim.comparisons.grouping import DATA, Comparison, Group, split, varies
from fedsim.comparisons.plots.figures import COLOURS, StyledFigure
from fedsim.comparisons.plots.panels import Panel, legend_labels, panels_of
from fedsim.comparisons.records import Record
from fedsim.comparisons.table import Spread
from fedsim.comparisons.text import printable
from fedsim.runs.scores import Score, personal_column, title

LABELS = {
    "round": "round",
    "epoch": "epoch",
    "bytes": "bytes sent and received",
    "sim_s": "simulated time (s)",
    "wall_s": "wall-clock time (s)",
}
_MARKERS = "os^DvP<X>*h"
_FEWEST_POINTS_TO_CUT = 4
_LIGHT_GREY = "#c4c4c4"
_DARK_GREY = "#666666"
# In inches: the room for one character, for a line of text, and for a legend's sample of a line.
_CHARACTER_WIDTH = 0.078
_LINE_HEIGHT = 0.22
_SAMPLE_WIDTH = 0.5


@dataclass(frozen=True)
class View:
    """What to draw: two columns, and the setting whose values get a panel each."""

    x: str
    y: str | None = None
    """By default, the column that each run is judged by."""
    panel: str | None = None
    target: Target | None = None
    log_x: bool | None = None
    """By default, when the longest curve would squeeze the shortest into a quarter of the axis."""

    def of(self, run: Record) -> list["View"]:
        """This run's curve and, if that scores the global model, the same one of the clients' own models."""
        y = self.y or run.headline
        twin = personal_column(y) if run.shows_personal else None
        return [replace(self, y=column) for column in (y, twin) if column]

    def shows(self, run: Record) -> bool:
        """Whether the figure has a curve of this run, in any panel."""
        return any(_has_points(run, view) for view in self.of(run))


class Look(NamedTuple):
    """How a line is drawn."""

    colour: str
    line: str = "-"
    marker: str = ""


class _Ranking(NamedTuple):
    """What decides which lines are named, where there are too many."""

    column: str
    higher: bool


def y_label(comparison: Comparison, view: View) -> str:
    column = view.y or comparison.runs[0].headline
    usual = LABELS.get(column) or scoring_of(comparison.runs, column).heading(column)
    return printable(comparison.names.own(column, usual))


def points(run: Record, view: View) -> tuple[np.ndarray, np.ndarray]:
    x = run.column(view.x)
    y = run.column(view.y or run.headline)
    known = np.isfinite(x) & np.isfinite(y)
    if view.log_x:
        # Round 0 has no place on a logarithmic axis.
        known &= x > 0
    return x[known], y[known]


def band(runs: list[Record], view: View) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Positions, and the mean and standard deviation of `runs` there.

    Seeds may be evaluated at different times. Each is interpolated, and keeps its final value once it
    has ended, so the curve ends at the table's figure.
    """
    curves = [points(run, view) for run in runs]
    grid = curves[0][0]
    if all(np.array_equal(x, grid) for x, _ in curves):
        values = np.array([y for _, y in curves])
    else:
        grid = np.unique(np.concatenate([x for x, _ in curves]))
        grid = grid[grid >= max(x[0] for x, _ in curves)]
        values = np.array([np.interp(grid, x, y) for x, y in curves])
    return grid, values.mean(axis=0), values.std(axis=0, ddof=1 if len(runs) > 1 else 0)


def curves_figure(comparison: Comparison, view: View) -> Figure:
    """The curves of every group. Those of clients' own models get panels of their own."""
    if view.log_x is None:
        view = replace(view, log_x=_lengths_differ_widely(comparison, view))
    if view.x == "sim_s":
        comparison = replace(comparison, is_timed=True)
    labels = legend_labels(comparison, view.panel)
    ranking = _ranking(comparison, view)
    places = _places_in_legend(labels, view, ranking)
    plots = _plots(comparison, view)
    columns = 2 if len(plots) == 4 else min(len(plots), 3)
    rows = math.ceil(len(plots) / columns)
    width = max(6.6, 4.4 * columns)
    # Scores on other data or of other models may lie far apart.
    share_y = view.panel != "model" and not any(varies(comparison.groups, key) for key in DATA)
    if len({Score.of(plot_view.y or "").name for plot_view, _ in plots}) > 1:
        share_y = False
    several_metrics = len({plot_view.y for plot_view, _ in plots}) > 1

    figure = StyledFigure(figsize=(width, (3.3 if columns > 1 else 3.9) * rows + 0.3))
    grid = figure.subplots(rows, columns, sharey=share_y, squeeze=False).ravel()
    for index, (plot_view, panel) in enumerate(plots):
        axes = grid[index]
        for group in panel.groups:
            _draw(axes, group, plot_view, places.get(labels[group]))
        _dress(axes, plot_view)
        axes.set_title(_wrapped(panel.title, width / columns - 0.8))
        if index % columns == 0 or several_metrics:
            axes.set_ylabel(y_label(comparison, plot_view))
            axes.tick_params(labelleft=True)
    for axes in grid[len(plots) :]:
        axes.remove()
    for axes in figure.axes:
        _scale_x(axes, view)
        _cut_off_start(axes)
    _add_legend(figure, _legend_entries(labels, places, view, ranking))
    return figure


def _has_points(run: Record, view: View) -> bool:
    x, _ = points(run, view)
    return len(x) > 0


def _plots(comparison: Comparison, view: View) -> list[tuple[View, Panel]]:
    """What each pair of axes holds. Those that would be empty are left out, unless all would be."""
    panels = panels_of(comparison, view.panel)
    views = dict.fromkeys(each for run in comparison.runs for each in view.of(run))
    plots = [
        (each, panel)
        for each in views
        for panel in panels
        if any(
            each in view.of(run) and _has_points(run, each) for group in panel.groups for run in group.runs
        )
    ]
    return plots or [(view, panels[0])]


def _ranking(comparison: Comparison, view: View) -> _Ranking:
    """By what is drawn, if it is known which way that is better, and otherwise by the runs' goal."""
    runs = comparison.runs
    column = view.y or runs[0].headline
    if not scoring_of(runs, column).direction(column):
        column = runs[0].headline
    return _Ranking(column, higher=scoring_of(runs, column).direction(column) != "lower")


def _places_in_legend(labels: dict[Group, str], view: View, ranking: _Ranking) -> dict[str, int]:
    """Each label's place. Of more lines than can be told apart, only the best get one."""
    drawn = [group for group in labels if any(view.shows(run) for run in group.runs)]
    lines = split(drawn, lambda group: labels[group])

    def merit(label: str) -> float:
        mean = Spread.of(run.final(ranking.column) for group in lines[label] for run in group.done).mean
        if np.isnan(mean):
            return -math.inf
        return mean if ranking.higher else -mean

    named = list(lines)
    if len(named) > 2 * len(COLOURS):
        best = sorted(named, key=merit)[-len(COLOURS) :]
        named = [label for label in named if label in best]
    return {label: place for place, label in enumerate(named)}


def _look(place: int | None) -> Look:
    if place is None:
        return Look(_LIGHT_GREY)
    lap, index = divmod(place, len(COLOURS))
    # A colour's second use is dashed, and takes its neighbour's marker.
    return Look(COLOURS[index], "--" if lap else "-", _MARKERS[index - lap])


def _draw(axes: Axes, group: Group, view: View, place: int | None) -> None:
    colour, line, marker = _look(place)
    runs = [run for run in group.runs if _has_points(run, view)]
    done = [run for run in runs if run.status == "done"]
    if done:
        x, mean, std = band(done, view)
        if place is None:
            axes.plot(x, mean, color=colour, lw=0.6, marker="." if len(x) == 1 else "", zorder=1)
        else:
            # Staggered markers keep lines apart in black and white, and show a curve of one point.
            every = max(1, len(x) // 6)
            marks = sorted({*range(place % every, len(x), every), len(x) - 1})
            axes.plot(x, mean, color=colour, lw=1.6, ls=line, marker=marker, ms=4, markevery=marks)
            if len(done) > 1:
                axes.fill_between(x, mean - std, mean + std, color=colour, alpha=0.16, lw=0)
    for run in runs:
        if run.status != "done":
            end = "x" if run.status == "diverged" else "o"
            axes.plot(*points(run, view), ":", color=colour, lw=1.1, marker=end, markevery=[-1], mfc="white")


def _dress(axes: Axes, view: View) -> None:
    axes.grid(True)
    axes.set_xlabel(LABELS[view.x])
    if view.target is not None and view.y == view.target.column:
        axes.axhline(view.target.value, color=_DARK_GREY, lw=0.8, ls="--", zorder=1)


def _lengths_differ_widely(comparison: Comparison, view: View) -> bool:
    """A run at 0, such as one that sends no bytes, would vanish from a logarithmic axis."""
    ends = [run.final(view.x) for group in comparison.groups for run in group.done]
    ends = [end for end in ends if not np.isnan(end)]
    return bool(ends) and max(ends) > 4 * min(ends) > 0


def _scale_x(axes: Axes, view: View) -> None:
    if view.log_x and axes.dataLim.x1 > 0:
        axes.set_xscale("log")
        narrow = axes.dataLim.x1 < 300 * axes.dataLim.minposx
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if narrow else (1,)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=view.x == "round"))
    if view.x == "bytes":
        axes.xaxis.set_major_formatter(EngFormatter("B"))


def _cut_off_start(axes: Axes) -> None:
    """An untrained model's perplexity, say, is so high that it would flatten all that follows."""
    sharing = axes.get_shared_y_axes().get_siblings(axes)
    curves = [np.asarray(line.get_ydata()) for each in sharing for line in each.lines]
    starts_at_0 = any(np.asarray(line.get_xdata())[0] == 0 for line in axes.lines)
    if not starts_at_0 or max(map(len, curves)) < _FEWEST_POINTS_TO_CUT:
        return
    later = np.concatenate([curve[1:] for curve in curves])
    span = np.ptp(later)
    if span and max(curve[0] for curve in curves) > later.max() + 4 * span:
        axes.set_ylim(min(curve.min() for curve in curves) - 0.1 * span, later.max() + 0.5 * span)


def _legend_entries(
    labels: dict[Group, str], places: dict[str, int], view: View, ranking: _Ranking
) -> list[tuple[str, Look]]:
    entries = [(label, _look(place)) for label, place in places.items()]
    drawn = {run: label for group, label in labels.items() for run in group.runs if view.shows(run)}
    unnamed = set(drawn.values()) - places.keys()
    if unnamed:
        worse = "lower" if ranking.higher else "higher"
        entries.append((f"{len(unnamed)} with {worse} {title(ranking.column)}", _look(None)))
    states = {run.status for run in drawn}
    if "diverged" in states:
        entries.append(("diverged", Look(_DARK_GREY, ":", "x")))
    if states - {"done", "diverged"}:
        entries.append(("unfinished", Look(_DARK_GREY, ":", "o")))
    if view.target is not None and view.y in (None, view.target.column):
        entries.append((f"target {view.target}", Look(_DARK_GREY, "--")))
    return entries


def _add_legend(figure: Figure, entries: list[tuple[str, Look]]) -> None:
    """Put the legend under the panels in as many columns as fit, and make the figure taller by as much."""
    if not entries:
        return
    width = figure.get_figwidth()
    texts = [_wrapped(label, width - _SAMPLE_WIDTH) for label, _ in entries]
    longest_lines = [max(len(line) for line in text.split("\n")) for text in texts]
    widest_first = sorted((_CHARACTER_WIDTH * count + _SAMPLE_WIDTH for count in longest_lines), reverse=True)
    columns = max(1, int(np.count_nonzero(np.cumsum(widest_first) < width)))
    rows = math.ceil(len(entries) / columns)
    extra_lines = sum(text.count("\n") for text in texts)
    figure.set_figheight(figure.get_figheight() + _LINE_HEIGHT * (rows + extra_lines))

    handles = []
    for text, (_, look) in zip(texts, entries, strict=True):
        # matplotlib hides a label that starts with an underscore.
        label = textwrap.indent(text, " ")
        handles.append(Line2D([], [], color=look.colour, ls=look.line, marker=look.marker, ms=4, label=label))
    figure.legend(
        handles=handles,
        loc="outside lower center",
        ncols=math.ceil(len(entries) / rows),
        columnspacing=1.2,
        handletextpad=0.3,
    )


def _wrapped(text: str, inches: float) -> str:
    """Long text takes more lines and is never cut, since the cut could hide what differs."""
    return textwrap.fill(text, int(inches / _CHARACTER_WIDTH), break_on_hyphens=False)
