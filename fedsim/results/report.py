"""One HTML file that holds a whole comparison and loads nothing from anywhere."""

import base64
import io
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure

from fedsim.errors import BadInput
from fedsim.network.clock import Exchange
from fedsim.results import retime
from fedsim.results.curves import LABELS, View, curves_figure, legend_labels, points
from fedsim.results.figures import MAX_TIMELINE_CLIENTS, partition_figure, style, timeline_figure
from fedsim.results.grouping import Comparison, show, split, varies
from fedsim.results.records import Record
from fedsim.results.table import Table, printable

MAX_PARTITIONS = 6
MAX_TIMELINES = 12
_TIMELINE_ROUNDS = 4
_MAX_EXCHANGES = 400


def render(table: Table, view: View, notes: list[str]) -> str:
    comparison = table.comparison
    runs = [run for group in comparison.groups for run in group.runs]
    axes = [
        x
        for x in dict.fromkeys([view.x, "epoch", "round", "bytes", "sim_s"])
        if any(len(points(run, replace(view, x=x))[0]) for run in runs)
    ]
    with style():
        curves = [(LABELS[x], _embed(curves_figure(comparison, replace(view, x=x)))) for x in axes]
        partitions, timeline = _partitions(runs), _timeline(comparison, view)
    header, rows, numeric = table.cells()
    shared = {
        key: show(value)
        for group in comparison.groups
        for key, value in group.settings.items()
        if value is not None and not varies(comparison.groups, key)
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    return template.render(
        header=header,
        rows=rows,
        numeric=numeric,
        notes=notes,
        metric=LABELS.get(view.y, view.y),
        curves=curves,
        partitions=partitions,
        timeline=timeline,
        limits={"partitions": MAX_PARTITIONS, "timelines": MAX_TIMELINES, "clients": MAX_TIMELINE_CLIENTS},
        shared=shared,
        runs=[
            (printable(str(run.path)), group.describe(comparison.keys), run)
            for group in comparison.groups
            for run in group.runs
        ],
    )


def _embed(figure: Figure) -> str:
    # As an image's source, an SVG can run no script and its ids cannot clash with another's.
    data = io.BytesIO()
    figure.savefig(data, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(data.getvalue()).decode()


def _partitions(runs: list[Record]) -> list[tuple[str, str]]:
    """A caption and a picture for each kind of split, from its first run that recorded one."""
    keys = ("dataset", "partition", "clients")
    pictures: list[tuple[str, str]] = []
    for same in split(runs, lambda run: str([run.config.get(key) for key in keys])).values():
        for run in same:
            if run.folder and len(pictures) < MAX_PARTITIONS:
                with suppress(BadInput):
                    picture = _embed(partition_figure(*run.folder.read_clients()))
                    caption = ", ".join(f"{key} {run.config.get(key)}" for key in (*keys, "seed"))
                    pictures.append((caption, picture))
                    break
    return pictures


def _timeline(comparison: Comparison, view: View) -> str | None:
    """The first rounds of one run for each line in the legend, on one time axis."""
    changes_time = view.panel in (*retime.KEYS, "clients", "cohort", "tau", "model", "algo")
    labels = legend_labels(comparison, None if changes_time else view.panel, timed=True)
    runs: dict[str, Record] = {}
    ends = []
    for group in comparison.groups:
        if labels[group] not in runs and len(runs) < MAX_TIMELINES:
            run = (group.done or group.runs)[0]
            with suppress(BadInput):
                if end := max(islice(retime.replay(run), _TIMELINE_ROUNDS), default=0):
                    runs[labels[group]] = run
                    ends.append(end)
    if not runs:
        return None
    until = float(np.quantile(ends, 0.75, method="higher"))
    timelines: dict[str, list[Exchange]] = {}
    for label, run in runs.items():
        exchanges = timelines[label] = []
        with suppress(BadInput):
            for seconds in retime.replay(run, exchanges):
                # Overlapped clients may be a round apart, so the earliest decides.
                if exchanges and exchanges[-1].start.min() >= until:
                    break
                if len(exchanges) >= _MAX_EXCHANGES:
                    until = min(until, seconds)
                    break
    return _embed(timeline_figure(timelines, until))
