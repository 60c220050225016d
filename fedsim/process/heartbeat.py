"""Signs of life: what a worker gives, and how a frozen worker is told from one in a long round."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from fedsim.errors import Stopped
from fedsim.process import events
from fedsim.util.terminal import discard_dead_output

INTERVAL = 0.25
"""Seconds between a worker's reports."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Loading a model and starting a GPU are long and give no beats, whatever a step takes.
_START_UP = 120.0
_STOPPING = 20.0


class Liveness(NamedTuple):
    """What a worker reports of itself."""

    beats: int = 0
    waiting: bool = False
    """For the other workers, in a collective."""


def stop_signals() -> list[signal.Signals]:
    """Those to handle. Under nohup SIGHUP is ignored, and stays so."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (under_nohup and number == signal.SIGHUP)]


@contextmanager
def handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle the stop signals. Python lets only the main thread do so; in another this does nothing."""
    in_main = threading.current_thread() is threading.main_thread()
    numbers = stop_signals() if in_main else []
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def _never() -> bool:
    return False


@dataclass
class Heartbeat:
    """A worker's count of finished pieces of work, and whether it has been asked to stop."""

    beats: int = 0
    stop: bool = False
    waiting: Callable[[], bool] = _never
    """Whether it is in a collective."""

    def beat(self) -> None:
        self.beats += 1

    def beat_or_stop(self) -> None:
        """A beat at a point where the work in hand can be dropped."""
        self.beats += 1
        if self.stop:
            raise Stopped

    def ask_to_stop(self, *signal: object) -> None:
        self.stop = True
        # After a hang-up, a `print` in the user's model must not turn the stop into a failure.
        discard_dead_output()

    def liveness(self) -> Liveness:
        return Liveness(self.beats, self.waiting())


class Watchdog:
    """Tells from the workers' reports whether one is frozen. Waiting for a slow worker is no freeze."""

    def __init__(self, workers: int, timeout: float, now: Callable[[], float] = time.monotonic) -> None:
        self._timeout = timeout
        self._now = now
        self._looked = now()
        self._reports = [Liveness()] * workers
        self._heard = [self._looked] * workers
        """When each worker last reported."""
        self._moved = [self._looked] * workers
        """When each worker's report last changed."""

    def hear(self, rank: int, report: Liveness) -> None:
        self._heard[rank] = self._now()
        if self._reports[rank] != report:
            self._reports[rank] = report
            self._moved[rank] = self._now()

    def leave(self, rank: int) -> None:
        """A worker that has finished is expected to be silent."""
        self._heard[rank] = float("inf")
        self._moved[rank] = float("inf")

    def hurry(self) -> None:
        """A stop must not wait out the whole timeout for a worker that is frozen."""
        self._timeout = min(self._timeout, _STOPPING)

    def frozen(self) -> events.Ended | None:
        """The run's end, if a worker is frozen. Call it often."""
        now = self._now()
        if now - self._looked > 8 * INTERVAL:
            # The watcher itself was suspended, as by Ctrl-Z, and the workers probably were too.
            self._heard = [max(moment, now) for moment in self._heard]
            self._moved = [max(moment, now) for moment in self._moved]
        self._looked = now
        # Workers start together, so one worker's first beat ends the allowance for all.
        started = any(report.beats for report in self._reports)
        limit = self._timeout + 2 * INTERVAL if started else max(self._timeout, _START_UP)
        for rank, report in enumerate(self._reports):
            last_sign = self._heard[rank] if report.waiting else self._moved[rank]
            if now - last_sign > limit:
                cause = f"worker {rank} is frozen: it has not finished a step in {limit:.0f} s (--timeout)"
                return events.Ended("failed", cause=cause, trouble="freeze")
        if now - max(self._moved) > limit:
            cause = f"all workers are frozen in a collective: none has moved in {limit:.0f} s (--timeout)"
            return events.Ended("failed", cause=cause, trouble="collective")
        return None
