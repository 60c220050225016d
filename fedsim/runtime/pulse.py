"""Signs of life: what a worker gives, and how a frozen worker is told from one in a long round."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fedsim.errors import Stopped

INTERVAL = 0.25
"""Seconds between a worker's reports."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Loading a model and starting a GPU are long and give no beats, whatever a step takes.
_START_UP = 120.0

Sign = tuple[int, bool]
"""A worker's beats so far, and whether it is waiting for the others."""


@contextmanager
def handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle Ctrl-C and SIGTERM. Python lets only the main thread do so; in another this does nothing."""
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in STOP_SIGNALS if in_main}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


@dataclass
class Pulse:
    beats: int = 0
    stop: bool = False
    waiting: Callable[[], bool] = bool

    def beat(self) -> None:
        self.beats += 1

    def tick(self) -> None:
        """A beat at a point where the work in hand can be dropped."""
        self.beats += 1
        if self.stop:
            raise Stopped

    def ask_to_stop(self, *signal: object) -> None:
        self.stop = True

    def sign(self) -> Sign:
        return self.beats, self.waiting()


@dataclass
class Watch:
    workers: int
    timeout: float
    now: Callable[[], float] = time.monotonic
    _signs: dict[int, Sign] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._looked = self.now()
        self._heard, self._moved = [self._looked] * self.workers, [self._looked] * self.workers

    def hear(self, rank: int, sign: Sign) -> None:
        self._heard[rank] = self.now()
        if self._signs.get(rank) != sign:
            self._signs[rank], self._moved[rank] = sign, self.now()

    def leave(self, rank: int) -> None:
        """A worker that has finished is expected to be silent."""
        self._heard[rank] = self._moved[rank] = float("inf")

    def frozen(self) -> str | None:
        """Say which worker is frozen, if one is. Call it often."""
        now = self.now()
        if now - self._looked > 8 * INTERVAL:
            # The watcher itself was suspended, as by Ctrl-Z, and the workers probably were too.
            self._heard, self._moved = ([max(t, now) for t in times] for times in (self._heard, self._moved))
        self._looked = now
        signs = [self._signs.get(rank, (0, False)) for rank in range(self.workers)]
        # Workers start together, so one worker's first beat ends the allowance for all.
        started = any(beats for beats, _ in signs)
        limit = self.timeout + 2 * INTERVAL if started else max(self.timeout, _START_UP)
        for rank, (_, waiting) in enumerate(signs):
            if now - (self._heard if waiting else self._moved)[rank] > limit:
                return f"worker {rank} is frozen: it has not finished a step in {limit:.0f} s (--timeout)"
        if now - max(self._moved) > limit:
            return f"all workers are frozen in a collective: none has moved in {limit:.0f} s (--timeout)"
        return None
