"""Simulated time and bytes, as a function of what each round did. docs/network.md gives the formulas."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedsim.errors import require
from fedsim.network.devices import Devices
from fedsim.network.round import Mode, Round, Trip
from fedsim.network.settings import NetworkSettings

__all__ = ["Clock", "Mode", "Round", "TimedExchange"]

_NUMBER = 4
"""Bytes."""


class TimedExchange(NamedTuple):
    """When some clients computed, and when their messages then travelled: all together, or each alone."""

    clients: np.ndarray
    start: np.ndarray
    finish: np.ndarray
    sent: float | np.ndarray
    arrived: float | np.ndarray
    asked: np.ndarray | None = None
    """When each one's download began, if that is apart from the exchange."""
    staleness: np.ndarray | None = None
    cut_off: float | None = None
    """For clients that came too late: when their round ended."""

    @staticmethod
    def of(trips: Sequence[Trip]) -> "TimedExchange":
        clients, asked, start, finish, arrived, _ = map(np.array, zip(*trips, strict=True))
        return TimedExchange(clients, start, finish, finish, arrived, asked)


class Clock:
    """Cumulative `seconds`, `bytes_up` and `bytes_down`, over all clients."""

    def __init__(self, settings: NetworkSettings, clients: int, seed: int, weights: int = 0) -> None:
        self.seconds = 0.0
        self.bytes_up = 0
        self.bytes_down = 0
        self._devices = Devices(settings, clients, seed, weights)
        # Some rounds have no barrier, so each client has a time of its own.
        self._ready = np.zeros(clients)
        self._barrier = 0.0
        """When the last round ended that all clients wait for."""
        self._arrival = 0.0
        """When the latest mean reaches the clients."""
        self._group_ready: list[float] = []
        self._fragments: list[tuple[int, float]] = []
        """Of each one in flight: the steps until it is needed, and when it arrives."""
        self._links_free = 0.0
        self._counts: dict[str, int] = {}
        """Since `take_figures`."""
        self._timeline: list[TimedExchange] | None = None

    def advance(self, round: Round, timeline: list[TimedExchange] | None = None) -> None:
        """Add one round, and append its exchanges to `timeline` if one is given."""
        self._timeline = timeline
        if round.timing:
            self._book(round)
        elif round.mode == "groups":
            self._groups(_by_client(round))
        elif len(round.clients):
            ways = {"overlapped": self._overlapped, "gossip": self._gossip, "streaming": self._streaming}
            ways.get(round.mode, self._blocking)(_by_client(round))

    def take_figures(self) -> dict[str, float]:
        """Staleness or late clients since the last call, for the log of a run that has them."""
        counts = self._counts
        self._counts = {}
        if "arrivals" not in counts:
            return dict(counts)
        return {"staleness": counts["staleness"] / counts["arrivals"], "staleness_max": counts["stalest"]}

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers. There is one for each client only if clients are out of step."""
        alike = self._ready.min() == self._ready.max()
        usual = {
            "seconds": self.seconds,
            "bytes_up": self.bytes_up,
            "bytes_down": self.bytes_down,
            "barrier": self._barrier,
            "arrival": self._arrival,
            "ready": self._ready[: 1 if alike else None].tolist(),
        }
        others = {
            "group_ready": self._group_ready,
            "fragments": self._fragments,
            "links_free": self._links_free,
            "counts": self._counts,
            "profiles": self._devices.profiles.digest,
        }
        return usual | {name: value for name, value in others.items() if value}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        require(
            state.get("profiles", "") == self._devices.profiles.digest,
            f"{self._devices.settings.profiles} has changed since this run began; put it back",
        )
        self.seconds = state["seconds"]
        self.bytes_up = state["bytes_up"]
        self.bytes_down = state["bytes_down"]
        self._barrier = state["barrier"]
        self._arrival = state["arrival"]
        self._ready[:] = state["ready"]
        self._group_ready = list(state.get("group_ready", []))
        self._fragments = [(steps, arrival) for steps, arrival in state.get("fragments", [])]
        self._links_free = state.get("links_free", 0.0)
        self._counts = dict(state.get("counts", {}))

    def _blocking(self, round: Round) -> None:
        devices = self._devices
        clients = round.clients
        steps = round.steps
        if round.mode == "lockstep":
            # A row per step; a client that has run out of steps still joins each exchange.
            steps = np.arange(steps.max())[:, None] < steps
        self._count(steps.size, round.up, round.down)
        now = self._arrival
        links = devices.links
        if round.polled:
            others = max(round.polled - len(clients), 0)
            self._count(round.polled, _NUMBER, 0)
            self._count(others, 0, round.down)
            now += links.exchange(clients, _NUMBER, 0, summable=False) + others * round.down / links.server
        if round.mode == "blocking" and not (links.is_ring or links.are_alike) and (round.up or round.down):
            # A slow link and slow steps add up only where one client has both.
            trips = devices.race(round.number, now, clients, steps, round.up, round.down)
            self._show(TimedExchange.of(trips))
            self._meet(trips[-1].arrived)
            return
        transfer = links.exchange(clients, round.up, round.down, round.summable)
        for busy in np.atleast_2d(self._busy(round, steps)):
            start = np.full(len(clients), now)
            finish = devices.finish(clients, start, busy)
            sent = float(finish.max())
            now = sent + transfer
            self._show(TimedExchange(clients, start, finish, sent, now))
        self._meet(now)

    def _overlapped(self, round: Round) -> None:
        clients = round.clients
        self._count(len(clients), round.up, round.down)
        start = np.maximum(self._ready[clients], self._barrier)
        finish = self._devices.finish(clients, start, self._busy(round, round.steps))
        self._ready[clients] = np.maximum(finish, self._arrival)
        self.seconds = max(float(finish.max()), self._arrival)
        transfer = self._devices.links.exchange(clients, round.up, round.down, round.summable)
        self._arrival = self.seconds + transfer
        self._show(TimedExchange(clients, start, finish, self.seconds, self._arrival))

    def _gossip(self, round: Round) -> None:
        assert round.edges is not None
        clients = round.clients
        self._count(len(round.edges), round.up, round.up)
        start = np.maximum(self._ready[clients], self._barrier)
        finish = self._devices.finish(clients, start, self._busy(round, round.steps))
        self._ready[clients] = finish
        senders, receivers = round.edges.T
        arrivals = self._ready[senders] + self._devices.links.along(round.edges, round.up)
        delivered = self._ready.copy()
        np.maximum.at(delivered, senders, arrivals)
        np.maximum.at(self._ready, receivers, arrivals)
        self.seconds = float(self._ready.max())
        self._arrival = self.seconds
        self._show(TimedExchange(clients, start, finish, finish, delivered[clients]))

    def _groups(self, round: Round) -> None:
        assert round.groups is not None
        devices = self._devices
        groups = round.groups
        self._count(len(round.clients), round.up, round.down)
        self._count(groups.count, groups.up, groups.down)
        ready = self._group_ready or [self._barrier] * groups.count
        start = np.array(ready)[groups.of]
        finish = devices.finish(round.clients, start, self._busy(round, round.steps))
        for group in np.unique(groups.of).tolist():
            own = groups.of == group
            members = round.clients[own]
            sent = float(finish[own].max())
            ready[group] = sent + devices.group_links.exchange(members, round.up, round.down, round.summable)
            self._show(TimedExchange(members, start[own], finish[own], sent, ready[group]))
        self._group_ready = ready
        self.seconds = max(ready)
        self._arrival = self.seconds
        if groups.up or groups.down:
            links = devices.to_server(groups.count)
            sent = self.seconds
            self._meet(sent + links.exchange(np.arange(groups.count), groups.up, groups.down, round.summable))
            self._show(TimedExchange(round.clients, finish, finish, sent, self.seconds))
            self._group_ready = []

    def _streaming(self, round: Round) -> None:
        clients = round.clients
        links = self._devices.links
        last = int(round.steps.max())
        marks = {last, *(steps for steps, _ in self._fragments)}
        marks.update(step for fragment in round.fragments for step in (fragment.sent, fragment.needed))
        stops = sorted(step for step in marks if step <= last)
        stretches = np.diff(np.minimum(np.array([0, *stops])[:, None], round.steps), axis=0)
        ready = np.maximum(self._ready[clients], self._barrier)
        for step, busy in zip(stops, self._busy(round, stretches), strict=True):
            finish = self._devices.finish(clients, ready, busy)
            self._show(TimedExchange(clients, ready, finish, finish, finish))
            ready = np.maximum(finish, self._awaited(step))
            for fragment in round.fragments:
                if fragment.sent == step:
                    self._count(len(clients), fragment.up, fragment.down)
                    sent = max(float(ready.max()), self._links_free)
                    arrival = sent + links.exchange(clients, fragment.up, fragment.down, round.summable)
                    self._links_free = arrival - links.delay(clients, round.summable)
                    self._fragments.append((fragment.needed, arrival))
                    self._show(TimedExchange(clients, finish, finish, sent, arrival))
            ready = np.maximum(ready, self._awaited(step))
        self._fragments = [(steps - last, arrival) for steps, arrival in self._fragments if steps > last]
        self._ready[clients] = ready
        self.seconds = float(ready.max())
        self._arrival = self.seconds

    def _awaited(self, step: int) -> float:
        """When the fragments that are needed after this step have arrived."""
        return max((arrival for steps, arrival in self._fragments if steps == step), default=0.0)

    def _book(self, round: Round) -> None:
        """A round that was timed before it was played."""
        assert round.timing is not None
        end, downloads, used, late = round.timing
        self.bytes_up += len(used) * int(round.up)
        self.bytes_down += downloads * int(round.down)
        self._meet(end)
        counts = self._counts
        if round.mode == "asynchronous":
            staleness = [trip.staleness for trip in used]
            counts["arrivals"] = counts.get("arrivals", 0) + len(used)
            counts["staleness"] = counts.get("staleness", 0) + sum(staleness)
            counts["stalest"] = max(counts.get("stalest", 0), *staleness)
            self._show(TimedExchange.of(used)._replace(staleness=np.array(staleness)))
            return
        counts["late"] = counts.get("late", 0) + len(late)
        if used:
            self._show(TimedExchange.of(used))
        if late:
            self._show(TimedExchange.of(late)._replace(cut_off=end))

    def _busy(self, round: Round, steps: np.ndarray) -> np.ndarray:
        return self._devices.busy(round.clients, steps, self._devices.jitter(round.number))

    def _count(self, messages: int, up: int, down: int) -> None:
        self.bytes_up += messages * int(up)
        self.bytes_down += messages * int(down)

    def _meet(self, now: float) -> None:
        self.seconds = now
        self._barrier = now
        self._arrival = now

    def _show(self, exchange: TimedExchange) -> None:
        if self._timeline is not None:
            self._timeline.append(exchange)


def _by_client(round: Round) -> Round:
    """Sorted, so that the order in which workers report cannot change the draws."""
    order = round.clients.argsort()
    groups = round.groups._replace(of=round.groups.of[order]) if round.groups else None
    return replace(round, clients=round.clients[order], steps=round.steps[order], groups=groups)
