"""Simulated time and bytes, as a function of what each round did. docs/network.md gives the formulas."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from fedsim.network.settings import NetworkSettings
from fedsim.util.seeding import stream

Mode = Literal["blocking", "overlapped", "lockstep"]


@dataclass(frozen=True)
class Round:
    """All that the clock needs to know of a round. None of it depends on the network."""

    number: int
    """From 1."""
    clients: np.ndarray
    """The ids of the clients that took part; may be empty."""
    steps: np.ndarray
    """The local steps of each of them."""
    up: int
    """Bytes that one client sends in one exchange."""
    down: int
    """Bytes that one client receives in one exchange."""
    mode: Mode = "blocking"
    """A lockstep round has an exchange after every step; the others have one at their end."""
    summable: bool = True
    """Whether messages can be added up in transit. If not, a ring must pass each one all the way round."""


class TimedExchange(NamedTuple):
    """When some clients computed, and when their messages then travelled."""

    clients: np.ndarray
    start: np.ndarray
    finish: np.ndarray
    sent: float
    arrived: float


class Clock:
    """Cumulative `seconds`, `bytes_up` and `bytes_down`, over all clients."""

    def __init__(self, settings: NetworkSettings, clients: int, seed: int) -> None:
        self.seconds = 0.0
        self.bytes_up = 0
        self.bytes_down = 0
        self._settings = settings
        self._link = settings.link
        self._seed = seed
        self._step_times = np.full(clients, settings.step_time, dtype=float)
        if settings.speed_spread:
            self._step_times *= stream(seed, "speeds").lognormal(0, settings.speed_spread, clients)
        # Overlapped rounds have no barrier, so each client has a time of its own.
        self._ready = np.zeros(clients)
        self._barrier = 0.0
        """When the last round that was not overlapped ended."""
        self._arrival = 0.0
        """When the latest mean reaches the clients."""

    def advance(self, round: Round, timeline: list[TimedExchange] | None = None) -> None:
        """Add one round, and append its exchanges to `timeline` if one is given."""
        if not len(round.clients):
            return
        # Sorted, so that the order in which workers report cannot change the draws.
        order = round.clients.argsort()
        clients = round.clients[order]
        steps = round.steps[order]
        transfer = self._transfer(round)
        if round.mode == "lockstep":
            # A row per step; a client that has run out of steps still joins each exchange.
            steps = np.arange(steps.max())[:, None] < steps
        busy = np.atleast_2d(self._busy(round.number, clients, steps))
        self.bytes_up += busy.size * int(round.up)
        self.bytes_down += busy.size * int(round.down)

        if round.mode == "overlapped":
            start = np.maximum(self._ready[clients], self._barrier)
            finish = start + busy[0]
            self._ready[clients] = np.maximum(finish, self._arrival)
            self.seconds = max(float(finish.max()), self._arrival)
            self._arrival = self.seconds + transfer
            if timeline is not None:
                timeline.append(TimedExchange(clients, start, finish, self.seconds, self._arrival))
            return
        now = self._arrival
        for row, slowest in zip(busy, busy.max(axis=1).tolist(), strict=True):
            sent = now + slowest
            if timeline is not None:
                timeline.append(
                    TimedExchange(clients, np.full(len(row), now), now + row, sent, sent + transfer)
                )
            now = sent + transfer
        self.seconds = now
        self._barrier = now
        self._arrival = now

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers. There is one for each client only if overlapped clients are out of step."""
        alike = self._ready.min() == self._ready.max()
        return {
            "seconds": self.seconds,
            "bytes_up": self.bytes_up,
            "bytes_down": self.bytes_down,
            "barrier": self._barrier,
            "arrival": self._arrival,
            "ready": self._ready[: 1 if alike else None].tolist(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seconds = state["seconds"]
        self.bytes_up = state["bytes_up"]
        self.bytes_down = state["bytes_down"]
        self._barrier = state["barrier"]
        self._arrival = state["arrival"]
        self._ready[:] = state["ready"]

    def _busy(self, number: int, clients: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The seconds that `steps` take."""
        variance = self._settings.jitter**2
        if variance:
            # Each step's time is gamma-distributed, so one draw gives the sum of any number of them.
            steps = stream(self._seed, "jitter", number).gamma(steps / variance, variance)
        return steps * self._step_times[clients]

    def _transfer(self, round: Round) -> float:
        """The seconds of one exchange."""
        if not round.up and not round.down:
            return 0.0
        rate, latency = self._link
        count = len(round.clients)
        if self._settings.topology == "server":
            return 2 * latency + (round.up + round.down) / rate
        if round.summable:
            return (count - 1) * (2 * latency + (round.up + round.down) / count / rate)
        return (count - 1) * (latency + round.up / rate)
