"""When each client is online."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_ROUNDING = 1e-9
"""Of a period. A client that is so close to coming online is online, or the clock could stand still."""


@dataclass(frozen=True)
class Availability:
    """Windows that come round again every `period` seconds. Each client has some, which do not overlap."""

    client: np.ndarray
    """Whose each window is, in rising order."""
    start: np.ndarray
    length: np.ndarray
    period: float

    @cached_property
    def _first(self) -> np.ndarray:
        """The place of each client's first window, and then the number of windows."""
        return np.searchsorted(self.client, np.arange(self.client[-1] + 2))

    def waits(self, now: float) -> np.ndarray:
        """For each client, the seconds until it is online."""
        since = (now - self.start) % self.period
        waits = np.where(since < self.length, 0, self.period - since)
        waits[waits < _ROUNDING * self.period] = 0
        return np.minimum.reduceat(waits, self._first[:-1])

    def finish(self, client: int, now: float, work: float) -> float:
        """When so many seconds of work are done, which pause while the client is away."""
        if not work:
            return now
        own = slice(self._first[client], self._first[client + 1])
        lengths = self.length[own]
        since = (now - self.start[own]) % self.period
        # The next period's windows, from now. One that is open now has a part at either end.
        starts = np.concatenate([np.zeros(len(since)), self.period - since])
        spans = np.concatenate([np.maximum(lengths - since, 0), np.minimum(lengths, since)])
        in_order = np.argsort(starts, kind="stable")
        done = np.cumsum(spans[in_order])
        periods = max(np.ceil(work / done[-1] - _ROUNDING) - 1, 0)
        rest = min(work - periods * done[-1], done[-1])
        last = np.searchsorted(done, rest * (1 - _ROUNDING))
        window = in_order[last]
        return float(now + periods * self.period + starts[window] + spans[window] - (done[last] - rest))
