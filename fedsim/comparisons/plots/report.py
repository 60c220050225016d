"""One HTML file that holds a whole comparison and loads nothing from anywhere."""

import base64
import io
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from fedsim.comparisons import retime
from fedsim.comparisons.differences import telling_keys
from fedsim.comparisons.formats import from_template
from fedsim.comparisons.grouping import DATA, Comparison, Group, by, split, varies
from fedsim.comparisons.names import show
from fedsim.comparisons.plots.curves import LABELS, View, curves_figure, y_label
from fedsim.comparisons.plots.figures import partition_figure, style
from fedsim.comparisons.plots.timeline import MAX_ROWS, end_of_first_rounds, first_exchanges, timeline_figure
from fedsim.comparisons.records import Record
from fedsim.comparisons.table import Table
from fedsim.comparisons.text import printable
from fedsim.errors import BadInput

MAX_PARTITIONS = 6
MAX_TIMELINES = 12


def render(table: Table, table_html: str, view: View) -> str:
    """The page's text."""
    comparison = table.comparison
    curves = []
    with style():
        for x in dict.fromkeys([view.x, "epoch", "round", "bytes", "sim_s"]):
            against_x = replace(view, x=x)
            if any(against_x.shows(run) for run in comparison.runs):
                curves.append((LABELS[x], _embed(curves_figure(comparison, against_x))))
        partitions = _partitions(comparison)
        timeline = _timeline(comparison, view)
    shared = {
        key: show(value)
        for group in comparison.groups
        for key, value in group.settings.items()
        if value is not None and not varies(comparison.groups, key)
    }
    keys = ["algo", *telling_keys(comparison)]
    return from_template(
        "plots/report.html",
        table=table_html,
        personal=any(name.startswith("personal_") for name in table.results),
        metric=y_label(comparison, view),
        curves=curves,
        partitions=partitions,
        timeline=timeline,
        limits={"partitions": MAX_PARTITIONS, "timelines": MAX_TIMELINES, "clients": MAX_ROWS},
        shared=shared,
        runs=[
            (printable(str(run.path)), comparison.describe(group, keys), run)
            for group in comparison.groups
            for run in group.runs
        ],
    )


def _embed(figure: Figure) -> str:
    # As an image's source, an SVG can run no script and its ids cannot clash with another's.
    data = io.BytesIO()
    figure.savefig(data, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(data.getvalue()).decode()


def _partitions(comparison: Comparison) -> list[tuple[str, str]]:
    """A caption and a picture for each kind of split, from its first run that recorded one."""
    keys = (*DATA, "partition", "clients")
    pictures = []
    for groups in split(comparison.groups, by(keys)).values():
        for run in (run for group in groups for run in group.runs):
            picture = _partition_picture(run)
            if picture:
                pictures.append(
                    (f"{comparison.describe(groups[0], keys)} seed={run.config.get('seed')}", picture)
                )
                break
        if len(pictures) == MAX_PARTITIONS:
            break
    return pictures


def _partition_picture(run: Record) -> str | None:
    if not run.folder:
        return None
    try:
        return _embed(partition_figure(*run.folder.read_clients()))
    except BadInput:
        return None


def _timeline(comparison: Comparison, view: View) -> str | None:
    """The first rounds of one run of each method, on one time axis."""
    changes_time = view.panel in (*retime.KEYS, *DATA, "clients", "cohort", "tau", "model", "algo")
    method_keys = [key for key in comparison.keys if key != view.panel or changes_time]
    shown: dict[Group, Record] = {}
    ends = []
    for group, *_ in split(comparison.groups, by(method_keys)).values():
        run = (group.done or group.runs)[0]
        end = end_of_first_rounds(run)
        if end:
            shown[group] = run
            ends.append(end)
        if len(shown) == MAX_TIMELINES:
            break
    if not shown:
        return None

    until = float(np.quantile(ends, 0.75, method="higher"))
    keys = ["algo", *telling_keys(replace(comparison, is_timed=True))]
    timelines = {}
    for group, run in shown.items():
        exchanges, until = first_exchanges(run, until)
        timelines[printable(comparison.describe(group, keys))] = exchanges
    return _embed(timeline_figure(timelines, until))
