"""Learning curves: a line and a band for each group, in a panel for each value of one setting."""

from dataclasses import dataclass

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from fedsim.results.figures import COLOURS, clipped
from fedsim.results.grouping import SCENARIO, Comparison, Group, by, natural, show, split, varies
from fedsim.results.records import Record
from fedsim.results.table import TITLES, Spread, printable

MAX_PANELS = 12
LABELS = TITLES | {
    "round": "round",
    "epoch": "epoch",
    "bytes": "bytes sent and received",
    "sim_s": "simulated time (s)",
    "wall_s": "wall-clock time (s)",
    "train_acc": "training accuracy (%)",
    "train_loss": "training loss",
    "test_loss": "test loss",
    "val_loss": "validation loss",
}
_MARKERS = "os^DvP<X>*h"
_GREY = "#c4c4c4"


@dataclass(frozen=True)
class View:
    """What to draw: two columns, and the setting whose values get a panel each."""

    x: str
    y: str = "test_acc"
    panel: str | None = None
    target: float | None = None
    log_x: bool | None = None
    """By default, when the longest curve would squeeze the shortest into a quarter of the axis."""


def choose_panel(comparison: Comparison) -> str | None:
    """A setting at each of whose few values the same methods can be compared, if there is one."""
    groups = comparison.groups
    for key in comparison.keys[1:]:
        parts = split(groups, by([key])).values()
        crossed = set.intersection(*({group.algo for group in part} for part in parts))
        if (
            2 <= len(parts) <= 6
            and min(map(len, parts)) > 1
            and crossed
            and (key in SCENARIO or len(groups) > 6)
        ):
            return key
    return None


def legend_labels(comparison: Comparison, panel: str | None, timed: bool) -> dict[Group, str]:
    """Each group's algorithm, and the settings that tell it from that algorithm's others in its panel.

    A figure of simulated time is `timed`, and names the topologies too if they differ.
    """
    mixed = timed and panel != "topology" and varies(comparison.groups, "topology")
    labels: dict[Group, str] = {}
    for same in split(comparison.groups, lambda group: "" if panel == "algo" else group.algo).values():
        cells = split(same, lambda group: group.settings.get(panel or "")).values()
        keys = [key for key in comparison.keys[1:] if any(varies(cell, key) for cell in cells)]
        if mixed and "topology" not in keys:
            keys.append("topology")
        if panel != "algo" and (varies(comparison.groups, "algo") or not keys):
            keys.insert(0, "algo")
        unset = " ".join(f"{key}=none" for key in keys)
        labels |= {group: printable(group.describe(keys) or unset or group.algo) for group in same}
    return labels


def points(run: Record, view: View) -> tuple[np.ndarray, np.ndarray]:
    x, y = run.column(view.x), run.column(view.y)
    known = np.isfinite(x) & np.isfinite(y)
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
    labels = legend_labels(comparison, view.panel, timed=view.x == "sim_s")
    named = _named(labels, view)
    panels = split(comparison.groups, lambda group: group.settings.get(view.panel or ""))
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = -(-len(panels) // columns)
    keys = _legend(comparison, labels, named, view)
    width = max(6.6, 4.4 * columns)
    inches = sorted((0.078 * len(str(key.get_label())) + 0.5 for key in keys), reverse=True)
    legend_rows = -(-len(keys) // max(1, int((np.cumsum(inches) < width).sum())))

    figure = Figure(figsize=(width, (3.3 if columns > 1 else 3.9) * rows + 0.3 + 0.22 * legend_rows))
    grid = figure.subplots(
        rows, columns, sharey=view.panel not in ("dataset", "model"), squeeze=False
    ).ravel()
    for index, value in enumerate(sorted(panels, key=natural)):
        axes = grid[index]
        for group in panels[value]:
            _draw(axes, group, view, named.get(labels[group]))
        _dress(axes, view)
        if view.panel:
            axes.set_title(clipped(printable(f"{view.panel}: {show(value) or 'none'}"), 48))
        if index % columns == 0:
            axes.set_ylabel(LABELS.get(view.y, view.y))
    for axes in grid[len(panels) :]:
        axes.remove()
    _scale_x(figure.axes, comparison, view)
    figure.legend(
        handles=keys,
        loc="outside lower center",
        ncols=-(-len(keys) // legend_rows),
        columnspacing=1.2,
        handletextpad=0.3,
    )
    return figure


def _named(labels: dict[Group, str], view: View) -> dict[str, int]:
    """The index of each label's look. Of more than can be told apart, only the most accurate get one."""
    drawn = [group for group in labels if any(len(points(run, view)[0]) for run in group.runs)]
    series = split(drawn, labels.__getitem__)

    def score(label: str) -> float:
        mean = Spread.of(run.final("test_acc") for group in series[label] for run in group.done).mean
        return float(np.nan_to_num(mean))

    best = series.keys() if len(series) <= 2 * len(COLOURS) else sorted(series, key=score)[-len(COLOURS) :]
    return {label: index for index, label in enumerate(label for label in series if label in best)}


def _look(index: int) -> tuple[str, str, str]:
    """A colour, a line style and a marker."""
    lap, index = divmod(index, len(COLOURS))
    return COLOURS[index], "--" if lap else "-", _MARKERS[index - lap]


def _draw(axes: Axes, group: Group, view: View, index: int | None) -> None:
    colour, line, marker = (_GREY, "-", "") if index is None else _look(index)
    runs = [run for run in group.runs if len(points(run, view)[0])]
    if done := [run for run in runs if run.status == "done"]:
        x, mean, std = band(done, view)
        if index is None:
            axes.plot(x, mean, color=colour, lw=0.6, zorder=1)
        else:
            # Staggered markers keep lines apart in black and white, and show a curve of one point.
            every = max(1, len(x) // 6)
            marks = sorted({*range(index % every, len(x), every), len(x) - 1})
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
    if view.target is not None and view.y == "test_acc":
        axes.axhline(view.target, color="#666666", lw=0.8, ls="--", zorder=1)


def _scale_x(panels: list[Axes], comparison: Comparison, view: View) -> None:
    ends = [run.final(view.x) for group in comparison.groups for run in group.done if run.final(view.x) > 0]
    logarithmic = bool(ends) and max(ends) > 4 * min(ends) if view.log_x is None else view.log_x
    for axes in panels:
        if logarithmic and axes.dataLim.x1 > 0:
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


def _legend(
    comparison: Comparison, labels: dict[Group, str], named: dict[str, int], view: View
) -> list[Artist]:
    def key(label: str, colour: str = "#666666", line: str = "-", marker: str = "") -> Artist:
        # matplotlib hides a label that starts with an underscore.
        return Line2D([], [], color=colour, ls=line, marker=marker, ms=4, label=" " + clipped(label, 70))

    keys = [key(label, *_look(index)) for label, index in named.items()]
    drawn = {run: group for group in comparison.groups for run in group.runs if len(points(run, view)[0])}
    if others := {labels[group] for group in drawn.values()} - named.keys():
        keys.append(key(f"{len(others)} with lower test accuracy", _GREY))
    states = {run.status for run in drawn} - {"done"}
    if "diverged" in states:
        keys.append(key("diverged", line=":", marker="x"))
    if states - {"diverged"}:
        keys.append(key("unfinished", line=":", marker="o"))
    if view.target is not None and view.y == "test_acc":
        keys.append(key(f"target {view.target:g}%", line="--"))
    return keys
