"""A whole sweep, as the command line and the Python call both run it."""

import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fedsim.comparisons.results import Results, compare
from fedsim.data.readers.arrays import notes_once
from fedsim.launch.launch import stopped_by_signals
from fedsim.process.heartbeat import handling_signals
from fedsim.runs.folder import RunFolder
from fedsim.sweeps import picking, pool, preflight, request
from fedsim.sweeps.folder import Entry, SweepFolder
from fedsim.sweeps.grid import Point
from fedsim.sweeps.progress import Progress
from fedsim.trained.run import Run
from fedsim.util import pinning


@contextmanager
def planned(given: Mapping[str, Any]) -> Iterator["Sweep"]:
    """The sweep that is asked for, with its plan shown and its runs checked. It must run within the block."""
    settings, points = request.read(given)
    texts = {path: text for point in points for path, text in point.settings.code.texts.items()}
    # The last run gets the code that the first got, whatever the user edits meanwhile.
    with pinning.pinned(texts), notes_once():
        # There is no work to keep yet, but scratch folders must still go.
        with handling_signals(signal.default_int_handler):
            sweep = Sweep(settings, points)
        yield sweep


class Sweep:
    """The runs of a sweep, and how each stands."""

    def __init__(self, settings: request.SweepSettings, points: list[Point]) -> None:
        self.settings = settings
        self.progress = Progress(settings.quiet)
        self.keys = picking.keys_to_pick(settings.pick, points) if settings.pick else []
        """The settings to pick."""
        self.was_stopped = False
        self._folder = SweepFolder(settings.folder)
        self._entries = {entry.point: entry for entry in self._folder.plan(points)}
        self._attempted: set[Point] = set()

        due = self._due(self._wanted())
        self.progress.show_plan(settings.folder, self.entries, due)
        preflights = preflight.try_all([entry.point for entry in due]) if due else []
        self._jobs = min(settings.jobs or pool.side_by_side(points, preflights), len(points))
        self._first = due
        if due:
            self.progress.say(f"Checked. {len(due)} to run, {min(self._jobs, len(due))} at a time.")

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    @property
    def failures(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.status == "failed"]

    @property
    def has_succeeded(self) -> bool:
        """A value may diverge, so long as another is picked."""
        all_ended = not any(self._entries[point].due for point in self._attempted)
        return all_ended and all(entry.status == "done" for entry in self._wanted())

    def run(self) -> None:
        """Go on until no run is due, or a signal comes. A second Ctrl-C raises KeyboardInterrupt at once."""
        with stopped_by_signals() as stop:
            self._run_all(self._first, stop)
            # If a picked value diverges at a later seed, the next best takes its place.
            while not stop.is_set():
                due = self._due(self._wanted())
                if not due:
                    break
                self.progress.say(f"Picked {', '.join(self.keys)}. {len(due)} more to run.")
                self._run_all(due, stop)
        self.was_stopped = stop.is_set() and any(entry.due for entry in self._wanted())

    def results(self) -> Results:
        """Of its own runs, and of no others that the folder holds."""
        started = [entry for entry in self.entries if RunFolder(entry.folder).is_run()]
        return compare([Run(entry.folder, entry.point.given) for entry in started], pick=self.keys)

    def _wanted(self) -> list[Entry]:
        """The runs that it needs, as far as is known by now."""
        if not self.keys:
            return self.entries
        return self._due(picking.trials(self.entries)) or picking.picked(self.entries, self.keys)

    def _due(self, entries: list[Entry]) -> list[Entry]:
        """A run that has failed is tried again only by the next sweep."""
        return [entry for entry in entries if entry.due and entry.point not in self._attempted]

    def _run_all(self, due: list[Entry], stop: threading.Event) -> None:
        for number, entry in enumerate(pool.Pool(self._folder, due, stop).run(self._jobs), 1):
            self._entries[entry.point] = entry
            if entry.status != "interrupted" or not stop.is_set():
                self._attempted.add(entry.point)
            self.progress.show_end(entry, number, len(due))
