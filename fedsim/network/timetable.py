"""Who starts and who arrives when, under an asynchronous order. It follows from the seed and the flags."""

import heapq
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from fedsim.network.devices import Devices
from fedsim.network.links import Queue
from fedsim.network.round import Trip
from fedsim.util.seeding import stream

_REPEAT_GAP = 2**24
"""Above any number of rounds."""
_STALEST = 100_000
"""Looking ahead stops here, since a client may be slow without any bound."""


def turn_of(round_index: int, repeat: int) -> int:
    """Takes the round's place in seeds, for a client that trains several times in one."""
    return round_index + repeat * _REPEAT_GAP


class Job(NamedTuple):
    """One client's turn of local steps."""

    version: int
    """The server's steps before its download."""
    repeat: int
    """The turns that this client has already had from the same version."""
    client: int

    @property
    def turn(self) -> int:
        return turn_of(self.version, self.repeat)


class Interval(NamedTuple):
    """From one step of the server to the next."""

    started: list[Job]
    arrived: dict[Job, Trip]
    """In the order of arrival. The last one sets off the step."""


class _Event(NamedTuple):
    time: float
    is_arrival: bool
    """Otherwise the steps are done, and the upload begins."""
    job: Job


@dataclass
class Timetable:
    """`concurrency` clients are at work at any moment, and the server steps after every `buffer` arrivals.

    It holds only the clients in flight. A resume plays it again from the start, which takes no training.
    """

    devices: Devices
    steps: np.ndarray
    """Of each client."""
    concurrency: int
    buffer: int
    up: int
    down: int

    def __post_init__(self) -> None:
        self._events: list[_Event] = []
        self._trips: dict[Job, Trip] = {}
        self._is_idle = np.ones(self.devices.count, bool)
        self._downloads = Queue(self.devices.links.server)
        self._uploads = Queue(self.devices.links.server)
        self._now = 0.0
        self._future = self._intervals()
        self._known: deque[Interval] = deque()
        self._first_known = 0
        self._staleness: dict[Job, int] = {}
        """Of the jobs that arrive in a known interval."""

    def interval(self, round_index: int) -> Interval:
        """Earlier ones are forgotten."""
        while True:
            if not self._known:
                self._look_ahead()
            if self._first_known == round_index:
                return self._known[0]
            for job in self._known.popleft().arrived:
                del self._staleness[job]
            self._first_known += 1

    def staleness(self, job: Job) -> int:
        """What it will be when this job arrives."""
        while job not in self._staleness and self._first_known + len(self._known) < job.version + _STALEST:
            self._look_ahead()
        return min(self._staleness.get(job, _STALEST), _STALEST)

    def _look_ahead(self) -> None:
        interval = next(self._future)
        self._known.append(interval)
        self._staleness |= {job: trip.staleness for job, trip in interval.arrived.items()}

    def _intervals(self) -> Iterator[Interval]:
        for version in count():
            interval = Interval([], {})
            # The same draws as a synchronous round of this number makes.
            choices = stream(self.devices.seed, "cohort", version)
            jitter = self.devices.jitter(version + 1)
            turns: dict[int, int] = {}
            while len(interval.arrived) < self.buffer:
                # All that happens at one instant is taken before anyone starts.
                if self._events and self._events[0].time <= self._now:
                    self._take(heapq.heappop(self._events), version, interval)
                    continue
                clients, next_online = self._choose(choices)
                jobs = [Job(version, turns.get(client, 0), client) for client in clients.tolist()]
                turns |= {job.client: job.repeat + 1 for job in jobs}
                self._start(jobs, self.devices.busy(clients, self.steps[clients], jitter))
                interval.started.extend(jobs)
                self._now = min(self._events[0].time if self._events else math.inf, next_online)
            yield interval

    def _choose(self, choices: np.random.Generator) -> tuple[np.ndarray, float]:
        """Idle clients for the free places; and if those are too few, when the next one comes online."""
        free = self.concurrency - len(self._trips)
        if not free:
            return np.arange(0), math.inf
        waits = self.devices.waits(self._now)
        online = np.flatnonzero(self._is_idle & (waits == 0))
        if len(online) >= free:
            return np.sort(choices.choice(online, free, replace=False)), math.inf
        return online, self._now + waits[self._is_idle & (waits > 0)].min(initial=math.inf)

    def _start(self, jobs: list[Job], busy: np.ndarray) -> None:
        devices = self.devices
        clients = np.array([job.client for job in jobs], int)
        self._is_idle[clients] = False
        starts = [
            devices.links.downloaded(client, self._now, self.down, self._downloads) for client in clients
        ]
        finishes = devices.finish(clients, np.array(starts), busy).tolist()
        for job, start, finish in zip(jobs, starts, finishes, strict=True):
            self._trips[job] = Trip(job.client, self._now, start, finish, arrived=math.inf)
            heapq.heappush(self._events, _Event(finish, False, job))

    def _take(self, event: _Event, version: int, interval: Interval) -> None:
        job = event.job
        if event.is_arrival:
            trip = self._trips.pop(job)
            interval.arrived[job] = trip._replace(arrived=event.time, staleness=version - job.version)
            self._is_idle[job.client] = True
        else:
            arrival = self.devices.links.uploaded(job.client, event.time, self.up, self._uploads)
            heapq.heappush(self._events, _Event(arrival, True, job))
