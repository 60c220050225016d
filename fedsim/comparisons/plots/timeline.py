"""The picture of when each client computes and communicates, and of when its message arrives."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from fedsim.comparisons import retime
from fedsim.comparisons.plots.figures import COLOURS
from fedsim.comparisons.records import Record
from fedsim.errors import BadInput
from fedsim.network.clock import TimedExchange

MAX_ROWS = 8
_ROUNDS = 4
_MAX_EXCHANGES = 400
_MAX_ARRIVALS = 20_000
_COMPUTING = COLOURS[0]
_COMMUNICATING = COLOURS[4]
_LATE = "#b5b5b5"
_INK = "#222222"


class Turn(NamedTuple):
    """One client's part in one exchange."""

    asked: float
    client: int
    start: float
    finish: float
    sent: float
    arrived: float
    arrives_alone: bool
    staleness: int | None
    cut_off: float | None

    @property
    def end(self) -> float:
        """When it makes room for another client."""
        if self.cut_off is not None:
            return self.cut_off
        return self.arrived if self.arrives_alone else self.finish


def end_of_first_rounds(run: Record) -> float:
    """In simulated seconds; 0 if the run recorded none. Asynchronous clients get as many turns."""
    exchanges: list[TimedExchange] = []
    at_work = run.config.get("concurrency") or run.config.get("cohort") or run.config.get("clients", 1)
    end = 0.0
    try:
        for rounds, seconds in enumerate(retime.replay(run, exchanges), start=1):
            end = seconds
            if _is_asynchronous(exchanges):
                if rounds * len(exchanges[0].clients) >= _ROUNDS * at_work:
                    break
            elif rounds == _ROUNDS:
                break
    except BadInput:
        return 0.0
    return end


def first_exchanges(run: Record, until: float) -> tuple[list[TimedExchange], float]:
    """Those that begin before `until`, and the time that they cover, which is less if they are very many."""
    exchanges: list[TimedExchange] = []
    with suppress(BadInput):
        for seconds in retime.replay(run, exchanges):
            if _is_asynchronous(exchanges):
                # A turn is recorded when it arrives, which for a straggler is long after it began.
                if len(exchanges) * len(exchanges[0].clients) >= _MAX_ARRIVALS:
                    return exchanges, min(until, seconds)
            elif exchanges and exchanges[-1].start.min() >= until:
                # Overlapped clients may be a round apart, so the earliest decides.
                break
            elif len(exchanges) >= _MAX_EXCHANGES:
                return exchanges, min(until, seconds)
    return exchanges, until


def timeline_figure(timelines: Mapping[str, list[TimedExchange]], until: float) -> Figure:
    """A panel for each name, over the first `until` simulated seconds."""
    shown = {name: _rows(exchanges, until) for name, exchanges in timelines.items()}
    titles = {name: textwrap.fill(name, 90, break_on_hyphens=False) for name in timelines}
    heights = [0.2 * len(rows) + 0.1 for _, rows in shown.values()]
    title_heights = [0.4 + 0.2 * title.count("\n") for title in titles.values()]
    figure = Figure(figsize=(9, sum(heights) + sum(title_heights) + 0.8))
    axes = figure.subplots(len(heights), 1, sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (name, (label, rows)) in zip(axes, shown.items(), strict=True):
        for row, turns in enumerate(rows.values()):
            _draw_row(panel, row, turns, until)
        panel.set_yticks(range(len(rows)), [str(key) for key in rows], size=8)
        panel.set(xlim=(0, until), ylim=(len(rows) - 0.5, -0.5), ylabel=label)
        panel.set_title(titles[name], loc="left")
    axes[-1].set_xlabel("simulated time (s)")
    drawn = [turn for _, rows in shown.values() for turns in rows.values() for turn in turns]
    figure.legend(handles=list(_keys(drawn)), loc="outside upper right", ncols=4)
    return figure


def _is_asynchronous(exchanges: list[TimedExchange]) -> bool:
    return bool(exchanges) and exchanges[0].staleness is not None


def _turns(exchange: TimedExchange, until: float) -> Iterator[Turn]:
    asked = exchange.start if exchange.asked is None else exchange.asked
    fields = asked, exchange.clients, exchange.start, exchange.finish, exchange.sent, exchange.arrived
    columns = np.broadcast_arrays(*fields)
    for index in np.flatnonzero(asked < until):
        staleness = None if exchange.staleness is None else int(exchange.staleness[index])
        times = (column[index].item() for column in columns)
        yield Turn(*times, exchange.asked is not None, staleness, exchange.cut_off)  # type: ignore[call-arg]


def _rows(exchanges: list[TimedExchange], until: float) -> tuple[str, dict[int, list[Turn]]]:
    """A row for each client. Where clients take turns most rows would be empty, so each is then a place."""
    turns = sorted((turn for one in exchanges for turn in _turns(one, until)), key=lambda turn: turn[:2])
    by_client = defaultdict(list)
    by_place = defaultdict(list)
    ends = np.zeros(0)
    for turn in turns:
        by_client[turn.client].append(turn)
        # The times in rounds.csv are rounded.
        free = np.flatnonzero(ends <= turn.asked * (1 + 1e-6))
        place = int(free[0]) if len(free) else len(ends)
        if place == len(ends):
            ends = np.append(ends, 0)
        ends[place] = turn.end
        by_place[place + 1].append(turn)
    take_turns = len(by_client) > max(len(by_place), MAX_ROWS)
    label, rows = ("place", by_place) if take_turns else ("client", by_client)
    return label, {key: rows[key] for key in sorted(rows)[:MAX_ROWS]}


def _draw_row(panel: Axes, row: int, turns: list[Turn], until: float) -> None:
    used = [turn for turn in turns if turn.cut_off is None]
    computing = [(turn.start, turn.finish) for turn in used]
    sending = [span for turn in used for span in ((turn.asked, turn.start), (turn.sent, turn.arrived))]
    late = [(turn.asked, turn.end) for turn in turns if turn.cut_off is not None]
    for spans, band, colour in (
        (computing, (row - 0.42, 0.48), _COMPUTING),
        (sending, (row + 0.06, 0.3), _COMMUNICATING),
        (late, (row - 0.42, 0.78), _LATE),
    ):
        bars = [(begin, end - begin) for begin, end in spans if end > begin]
        panel.broken_barh(bars, band, fc=colour, ec="white", lw=0.4)
    arrivals = [turn for turn in used if turn.arrives_alone and turn.arrived <= until]
    panel.plot([turn.arrived for turn in arrivals], [row + 0.21] * len(arrivals), "o", ms=2.5, color=_INK)
    last_label = -np.inf
    for turn in arrivals:
        # Numbers that would run into each other are left out.
        if turn.staleness is not None and turn.arrived - last_label > until / 45:
            box = {"fc": "white", "ec": "none", "pad": 0.3}
            text = str(turn.staleness)
            panel.text(turn.arrived, row - 0.16, text, size=5.5, ha="center", va="center", bbox=box)
            last_label = turn.arrived


def _keys(turns: list[Turn]) -> Iterator[Artist]:
    yield Patch(color=_COMPUTING, label="computing")
    yield Patch(color=_COMMUNICATING, label="communicating")
    if any(turn.arrives_alone for turn in turns):
        is_stale = any(turn.staleness is not None for turn in turns)
        label = "arrival, and its staleness" if is_stale else "arrival"
        yield Line2D([], [], marker="o", ms=2.5, color=_INK, ls="", label=label)
    if any(turn.cut_off is not None for turn in turns):
        yield Patch(color=_LATE, label="too late")
