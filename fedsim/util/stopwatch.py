"""Where a worker's time goes: into computing, or into waiting for an exchange."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

Account = Literal["compute", "comm", "neither"]
_MOST_PENDING = 256


class Stopwatch:
    """Charges each stretch of time to one account. It runs only inside `running`.

    A host is far ahead of its GPU, so its own clock would charge queued steps to whichever call waits
    for them. There the stretches are marked by events on the stream, and read once the GPU has passed them.
    """

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self._seconds: dict[Account, float] = {"compute": 0.0, "comm": 0.0, "neither": 0.0}
        self._account: Account | None = None
        self._marks: deque[tuple[float | torch.cuda.Event, Account | None]] = deque()
        """When each stretch began, and its account."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """Time in this block is computing, unless it is charged to another account."""
        self._switch("compute")
        try:
            yield
        finally:
            self._switch(None)

    @contextmanager
    def charging(self, account: Account) -> Iterator[None]:
        before = self._account
        if before is None:
            yield
            return
        self._switch(account)
        yield
        self._switch(before)

    def read(self) -> dict[Account, float]:
        """The seconds in each account since the last reading. It waits for the GPU."""
        self._settle(keep=1)
        seconds = self._seconds
        self._seconds = dict.fromkeys(seconds, 0.0)
        return seconds

    def _switch(self, account: Account | None) -> None:
        self._account = account
        self._marks.append((self._now(), account))
        if len(self._marks) > 2 * _MOST_PENDING:
            # The GPU has long passed the older half.
            self._settle(keep=_MOST_PENDING)

    def _now(self) -> float | torch.cuda.Event:
        if self.on_gpu:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()

    def _settle(self, keep: int) -> None:
        while len(self._marks) > keep:
            start, account = self._marks.popleft()
            if account:
                self._seconds[account] += _seconds_between(start, self._marks[0][0])


def _seconds_between(start: float | torch.cuda.Event, end: float | torch.cuda.Event) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return end - start
    assert isinstance(start, torch.cuda.Event) and isinstance(end, torch.cuda.Event)
    end.synchronize()
    return start.elapsed_time(end) / 1000
